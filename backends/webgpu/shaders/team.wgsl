// A team is eight neighbouring threads. They exchange values by subgroup shuffles where a subgroup
// holds a whole team, and otherwise through workgroup memory. Every thread must make every call.

const TEAM = 8u;

var<private> thread_index: u32;

#if SUBGROUPS
struct Member { @builtin(subgroup_invocation_id) subgroup_lane: u32 }
var<private> team_start: u32;

fn join_team(thread: u32, member: Member) {
    thread_index = thread;
    team_start = member.subgroup_lane & ~(TEAM - 1u);
}

fn offer(own: vec4<f32>) {}
fn offered_by(lane: u32, own: vec4<f32>) -> vec4<f32> { return subgroupShuffle(own, team_start + lane); }
fn swapped(own: vec4<f32>, apart: u32) -> vec4<f32> { return subgroupShuffleXor(own, apart); }

fn gathered(own: u32) -> array<u32, TEAM> {
    var words = array<u32, TEAM>();
    #unroll lane < 8 {
        words[lane] = subgroupShuffle(own, team_start + lane);
    }
    return words;
}
#else
struct Member { @builtin(local_invocation_index) unused: u32 }
var<workgroup> offers: array<vec4<f32>, THREADS>;
var<workgroup> offered_words: array<array<u32, TEAM>, THREADS / TEAM>;

fn join_team(thread: u32, member: Member) { thread_index = thread; }

fn offer(own: vec4<f32>) {
    workgroupBarrier();
    offers[thread_index] = own;
    workgroupBarrier();
}

// What `lane` of the team last offered.
fn offered_by(lane: u32, own: vec4<f32>) -> vec4<f32> { return offers[(thread_index & ~(TEAM - 1u)) + lane]; }

// The value of the thread whose lane differs from this one's in the bits of `apart`.
fn swapped(own: vec4<f32>, apart: u32) -> vec4<f32> {
    offer(own);
    return offers[thread_index ^ apart];
}

// Every lane's word.
fn gathered(own: u32) -> array<u32, TEAM> {
    workgroupBarrier();
    offered_words[thread_index / TEAM][thread_index % TEAM] = own;
    workgroupBarrier();
    return offered_words[thread_index / TEAM];
}
#end
