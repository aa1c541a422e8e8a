"""Arithmetic on counts and sizes."""

import math


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def prime_factors(n: int) -> list[int]:
    factor = next((factor for factor in range(2, math.isqrt(n) + 1) if n % factor == 0), n)
    return [factor, *prime_factors(n // factor)] if n > 1 else []
