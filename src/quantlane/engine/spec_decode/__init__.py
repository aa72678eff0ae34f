"""Speculative decoding.

A step verifies a draft by sampling a token after each draft token, with the random values that it
would have used without a draft. Tokens are accepted up to the first mismatch, so drafts never
change the output.
"""
