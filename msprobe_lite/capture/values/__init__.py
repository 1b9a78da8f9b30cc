"""Samples each module's weights, inputs, outputs and gradients for `diff --values`. See `recorder.ValueRecorder`."""
