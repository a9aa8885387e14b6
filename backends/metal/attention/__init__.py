"""The kernels of attention: MLX's own, and ours in `../msl/`, each checked before its first use."""
