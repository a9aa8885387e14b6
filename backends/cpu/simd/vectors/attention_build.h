// What a build of attention includes ahead of its target pragma.
#pragma once

#include "../linked.h"
#include "../problem.h"
#include "../scratch.h"
#include "../sparsity.h"
#include "target.h"
