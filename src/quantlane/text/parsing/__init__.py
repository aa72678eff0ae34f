"""Parsers and grammars for reasoning, tool calls and structured output."""
