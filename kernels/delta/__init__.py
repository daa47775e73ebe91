"""The gated delta rule: a recurrent layer's kernels, their reference, and where its state is kept."""
