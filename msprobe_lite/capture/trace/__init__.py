"""Takes a few numbers from every step, and the settings once, for `diff --values`. See `recorder.TraceRecorder`."""
