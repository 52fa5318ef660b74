"""Offering the best of a list of decisions, whose code is their index in it."""

import math
from typing import Any

from convfy._kernels.cpu.active_set.slots import MOST_OFFERS, OFFERED, PRICE_NOISE, Slots
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import numbers, skip
from convfy._kernels.cpu.runtime.simd import bits, full, lanes, minimum, where
from convfy._kernels.cpu.tile import Tile


def offers_for(n_decisions: int) -> int:
    """Return how many decisions to offer at once. More save steps, and make each step dearer."""
    return min(max(2, round(n_decisions**0.5 / 1.6)), 32)


@inlined
def offer_cheapest(tile: Tile, at: Slots, height: int, prices: Any, count: int) -> None:
    """Offer the decisions whose risk, in `prices`, is not clearly above the support's lowest."""
    width, zero = lanes(prices), full(prices, 0.0)
    ceiling, own = zero + math.inf, numbers(at.line)
    for slot in range(height):
        codes, weights = numbers(skip(at.codes, slot)), numbers(skip(at.weights, slot))
        for row in range(width):
            place = int(codes[row]) * width + row
            own[row] = price = numbers(prices)[place]
            numbers(prices)[place] = math.inf if weights[row] > 0 else price
        ceiling = where(at.weights[slot] > 0.0, minimum(at.line[0], ceiling), ceiling)
    ceiling, offered = ceiling + tile.settings[PRICE_NOISE], zero
    best = zero - 1.0
    for offer in range(int(tile.settings[MOST_OFFERS])):
        taken, best, least, index = best, zero, zero + math.inf, zero
        for decision in range(count):
            prices[decision] = price = where(taken == index, math.inf, prices[decision])
            best = where(price < least, index, best)
            least = minimum(price, least)
            index = index + 1.0
        if not bits(least < ceiling):
            break
        at.offers[offer], offered = best, where(least < ceiling, offered + 1.0, offered)
    tile.row[OFFERED] = offered
