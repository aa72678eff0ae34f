"""Entry point of the `quantlane` command."""

import gc
import signal


def main() -> None:
    """Run the CLI. During imports and shutdown, SIGINT terminates the process without cleanup."""
    original_handler = signal.getsignal(signal.SIGINT)
    terminating_handler = (
        signal.SIG_DFL if original_handler is signal.default_int_handler else original_handler
    )
    signal.signal(signal.SIGINT, terminating_handler)
    gc.set_threshold(200_000)  # imports allocate many objects but create little garbage
    import quantlane.cli

    try:
        signal.signal(signal.SIGINT, original_handler)
        quantlane.cli.main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        signal.signal(signal.SIGINT, terminating_handler)
        gc.freeze()  # skip the full garbage collection at interpreter exit


if __name__ == "__main__":
    main()
