"""The random bits of stochastic rounding: a pure function of parameter, step, element and which tensor they are for.

So they are the same on both back ends, on every replica, for every launch setting and after a resume, and torch's
generator is never touched.

Only a chunk is hashed. That gives the coefficients of a quadratic in the number of a pair of neighbours, whose value
modulo 2^32 is their noise: two multiply-adds, where Philox would take a hundred instructions. The constant term makes
each value uniform, which is all that unbiased rounding needs. The linear term makes two elements uncorrelated on
average, and the square keeps a chunk from rounding in stripes when the linear term happens to be small.
"""

from mpt.kernels.primitives import Const, Lanes, Several

# The multipliers and shifts of a low-bias 32-bit mixer found by Chris Wellons's hash prospector (public domain).
FIRST, SECOND = 0x21F0AAAD, 0x735A2D97
# Odd, with no pattern in their bits: the fractions of the square roots of 2 and 11.
THIRD, FOURTH = 0x6A09E667, 0x510E527F

WEIGHT_NOISE, STATE_NOISE = 0, 1  # slot k takes STATE_NOISE + k


def mix(x: Lanes, key: Lanes) -> Lanes:
    """A permutation of the int32s for each key. Shifts are arithmetic, so each is masked."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF) ^ key) * SECOND
    return x ^ ((x >> 15) & 0x1FFFF)


def chunk_keys(index: Lanes, step: Lanes, chunk: Lanes) -> Several:
    """The coefficients for one chunk, parameter and step. That of the square is odd, which the low 16 bits need."""
    constant, linear = mix(mix(index + THIRD, step), chunk), mix(mix(step + FOURTH, chunk), index)
    return constant, linear, mix(constant, linear) | 1


def draw(keys: Several, pair: Lanes) -> Lanes:
    """32 bits for the pair of elements with this number in its chunk."""
    return (keys[2] * pair + keys[1]) * pair + keys[0]


def noise_for(bits: Lanes, which: Const) -> Lanes:
    """From a pair's draw, 16 uniform bits in each half, for its weights or one of its moments. Any two are
    uncorrelated."""
    if which == 0:
        noise = bits
    elif which == 1:
        noise = bits * THIRD
    elif which == 2:
        noise = bits * FOURTH
    else:
        noise = mix(bits, which)
    return noise
