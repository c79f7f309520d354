"""The conformance kit: cases for an operator, their files, and verdicts on answers to them."""
