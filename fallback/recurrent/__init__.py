"""The gated delta rule and the causal convolution, which carry a state from token to token."""
