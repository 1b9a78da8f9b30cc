"""Defines `Source`, the base class of every way of seeing kernel calls."""

from msprobe_lite.capture.pipeline import CapturePipeline


class Source:
    """Finds kernel calls of one kind, and shows those of a checked step to the pipeline.

    A subclass hooks into whatever launches its kernels. Work that it notices but cannot show is a blind spot, which it
    reports with `pipeline.report_blind_spot`. It overrides only the methods that it needs, and calls `super()` in them.

    Example:
        class ExtensionSource(Source):
            def run(self, kernel, function, *args, **kwargs):
                if not self.is_active:
                    return function(*args, **kwargs)
                pending = self.pipeline.begin(kernel, args, kwargs)
                result = function(*args, **kwargs)
                pending.finish(result)
                return result
    """

    # Set by `install`.
    pipeline: CapturePipeline

    def __init__(self) -> None:
        self.is_installed = False
        # Whether the current step is checked.
        self.is_active = False
        # Whether it locates calls now, although it may be inactive.
        self.needs_modules = False

    def install(self, pipeline: CapturePipeline) -> None:
        """Put the source's hooks in place. It stays inactive until `set_active`."""
        self.pipeline, self.is_installed = pipeline, True

    def set_active(self, active: bool) -> None:
        """Start or stop showing calls to the pipeline.

        This is called at every boundary, also with an unchanged value and after `uninstall`. So a source that could not
        safely add or remove a hook can try again.
        """
        self.is_active = active and self.is_installed

    def flush(self) -> None:
        """Send what is still held, and report blind spots. This is called after each step, and after the last call."""

    def after_step(self) -> None:
        """Act when all the work for the end of a step has been done."""

    def finish(self) -> None:
        """Complete the checks that are in progress. This is called before the last `flush`, and may wait."""

    def uninstall(self) -> None:
        """Remove the source's hooks, and never be active again. Any thread or signal handler may call this."""
        self.is_installed = self.is_active = False
