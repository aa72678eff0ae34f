"""Time process startup to the second generated token, with a cold and a warm kernel cache."""

import os
import subprocess
import sys
import tempfile
import time

from synthetic_model import get_model_path
from timing import QUANTLANE, Report, create_parser

PROGRAM = """
import os, sys, quantlane as ql
list(ql.load_model(sys.argv[1], sys.argv[2]).generate_ids(range(int(sys.argv[3])), 2))
os._exit(0)
"""


def main():
    parser = create_parser(__doc__, device="cuda", prompt=512, save=False)
    parser.add_argument("models", nargs="*", default=["8b"])
    options = parser.parse_args()
    report = Report("startup", options.device)
    for model_name in options.models:
        arguments = map(str, (get_model_path(model_name), options.device, options.prompt))
        command = sys.executable, "-c", PROGRAM, *arguments
        with tempfile.TemporaryDirectory() as cache_directory:
            for cache_state in "empty", "full":
                start_time = time.perf_counter()
                subprocess.run(
                    command, check=True, env=os.environ | {"QUANTLANE_CACHE": cache_directory}
                )
                report.add_case(
                    f"{model_name}, {cache_state} cache",
                    {QUANTLANE: time.perf_counter() - start_time},
                )
    report.finish(options.save)


if __name__ == "__main__":
    main()
