"""The subprocess that renders chat templates.

A request is two lines of JSON: the template source (empty to reuse the previous one), and
`[variables, max_length, timeout_seconds]`. The response is one line: `[status, text]`.

A template is untrusted code from a downloaded file. Jinja's sandbox blocks access to Python
objects, but does not limit time or memory, as in `9 ** 9 ** 9` or a string that doubles in a loop.
Only a separate process can be killed during such an operation. This module imports nothing from
quantlane, so that it starts quickly.
"""

import faulthandler
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 512 << 20


class TemplateRaisedError(Exception):
    """Raised when a template calls `raise_exception` to reject its input."""


class GenerationTagExtension(Extension):
    """Renders the body of `{% generation %}`, a tag that marks assistant text for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's interface)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class TemplateSandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Allow `list.append` and `list.pop`, which Kimi templates use and llama.cpp allows."""
        is_list_queue_method = type(obj) is list and attr in ("append", "pop")
        return is_list_queue_method or super().is_safe_attribute(obj, attr, value)


def raise_template_error(message: object) -> NoReturn:
    raise TemplateRaisedError(message)


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Serialize `value` without the HTML escaping and key sorting of Jinja's `tojson` filter."""
    # `map` and `select` return iterators.
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(8)
def compile_template(source: str) -> Template:
    environment = TemplateSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTagExtension]
    )
    environment.filters["tojson"] = to_json
    environment.filters["from_json"] = json.loads
    environment.globals["raise_exception"] = raise_template_error
    environment.globals["strftime_now"] = lambda time_format: datetime.now().strftime(time_format)
    return environment.from_string(source)


def render_template(source: str, variables: dict[str, Any], max_length: int) -> tuple[str, str]:
    """Return a status, and the rendered text or an error message.

    The status is "ok", "rejected" (the template called `raise_exception`), "failed" (a runtime
    error, which may depend on the input) or "invalid" (a syntax error or an exceeded limit).
    """
    text_chunks = []
    output_length = 0
    try:
        for text_chunk in compile_template(source).generate(variables):
            text_chunks.append(text_chunk)
            output_length += len(text_chunk)
            if output_length > max_length:
                return "invalid", f"the rendered output exceeds {max_length:,} characters"
    except TemplateRaisedError as error:
        return "rejected", str(error)
    except TemplateSyntaxError as error:
        return "invalid", f"line {error.lineno}: {error.message}"
    except MemoryError:
        return "invalid", f"rendering exceeds the memory limit of {MAX_MEMORY_BYTES >> 20} MiB"
    except Exception as error:  # a template can raise almost any exception type
        return "failed", f"{type(error).__name__}: {error}"
    return "ok", "".join(text_chunks)


def serve_requests() -> None:
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # the limit is already lower, or unsupported
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    print("ready", flush=True)
    source = ""
    for template_line, request_line in zip(sys.stdin, sys.stdin):
        source = source if template_line.isspace() else json.loads(template_line)
        variables, max_length, timeout_seconds = json.loads(request_line)
        # The watchdog is a native thread, so it fires even while one operation holds the GIL.
        faulthandler.dump_traceback_later(timeout_seconds, exit=True)
        status, text = render_template(source, variables, max_length)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([status, text if status == "ok" else text[:300]]), flush=True)


if __name__ == "__main__":
    serve_requests()
