"""Renders pictures of gears on a conveyor belt, sound and faulty, for the photo demo."""

from dataclasses import dataclass

import cv2
import numpy as np

CLASSES = ("broken", "cracked", "good", "rusty")
HEIGHT, WIDTH = 240, 320

_METALS = ((0.66, 0.68, 0.71), (0.58, 0.60, 0.63), (0.72, 0.72, 0.70), (0.70, 0.68, 0.60))
_BELTS = ((0.07, 0.20, 0.15), (0.07, 0.14, 0.25), (0.12, 0.13, 0.14), (0.06, 0.17, 0.20))
_RUST = ((0.16, 0.05, 0.02), (0.48, 0.17, 0.04))
_GAMMA = 2.2
_DOWN, _ACROSS = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)


@dataclass(frozen=True)
class _Gear:
    """Where it lies, and each pixel's place on it in polar coordinates."""

    centre: np.ndarray
    size: float  # the radius at the tips of the teeth
    radius: np.ndarray
    angle: np.ndarray

    def point(self, share: float, angle: float) -> np.ndarray:
        return self.centre + share * self.size * np.array([np.cos(angle), np.sin(angle)])

    def distance_to(self, share: float, angle: float) -> np.ndarray:
        x, y = self.point(share, angle).astype(np.float32)
        return np.hypot(_ACROSS - x, _DOWN - y)

    def turned_from(self, angle: float) -> np.ndarray:
        return (self.angle - angle + np.pi) % (2 * np.pi) - np.pi


def draw(fault: str, night: bool, random: np.random.Generator) -> np.ndarray:
    """One picture as RGB bytes. At night the lamp is orange, and the sensor is noisy."""
    centre = np.array([WIDTH, HEIGHT]) / 2 + random.uniform(-9, 9, 2)
    x, y = _ACROSS - np.float32(centre[0]), _DOWN - np.float32(centre[1])
    gear = _Gear(centre, random.uniform(78, 92), np.hypot(x, y), np.arctan2(y, x))
    inside = _outline(gear, fault == "broken", random)
    height, colour = _relief(gear, inside, random), _metal(gear, random)
    gloss = np.ones_like(height)
    if fault == "cracked":
        crack = _crack(gear, random)
        height, gloss = height - 3 * crack, 1 - crack
        colour = colour * (1 - 0.95 * crack[..., None])
    if fault == "rusty":
        rust, tone = _rust(gear, random), _ramp(_noise(2, random), -2, 2)
        colour = _mixed(colour, _mixed(*np.array(_RUST, np.float32), tone), rust)
        height, gloss = height + 0.5 * rust * tone, 1 - rust
    lamp = random.uniform(0, 2 * np.pi)
    cover = _ramp(inside, -0.7, 0.7)
    part = _lit(gear, height, colour, gloss, lamp)
    return _photographed(_mixed(_belt(cover, lamp, random), part, cover), night, random)


def _ramp(values: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((values - low) / (high - low), 0, 1)


def _mixed(under: np.ndarray, over: np.ndarray, share: np.ndarray) -> np.ndarray:
    return under + (over - under) * share[..., None]


def _noise(grain: int, random: np.random.Generator) -> np.ndarray:
    coarse = random.standard_normal((HEIGHT // grain + 2, WIDTH // grain + 2), np.float32)
    return cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)


def _outline(gear: _Gear, broken: bool, random: np.random.Generator) -> np.ndarray:
    """How far each pixel lies inside the metal. It is negative outside."""
    teeth, turn = int(random.integers(12, 17)), random.uniform(0, 2 * np.pi)
    root = 0.8 * gear.size
    tooth = _ramp(np.cos(teeth * (gear.angle - turn)), -0.35, 0.65)
    rim = root + (gear.size - root) * tooth
    if broken:
        pitch = 2 * np.pi / teeth
        gap = np.abs(gear.turned_from(turn + pitch / 2)) / pitch  # it takes two teeth
        stump = root - random.uniform(12, 24) * (1 - gap) + 2 * _noise(5, random)
        rim = np.where(gap < 1, stump, rim)
    solid = (rim > gear.radius) & (gear.radius > 0.15 * gear.size)
    along, aside = (gear.radius * part(gear.angle - turn) for part in (np.cos, np.sin))
    solid &= ~((along > 0) & (along < 0.21 * gear.size) & (np.abs(aside) < 0.045 * gear.size))
    holes = int(random.choice([0, 3, 4, 5]))
    for hole in range(holes):
        solid &= gear.distance_to(0.48, turn + 2 * np.pi * hole / holes) > 0.075 * gear.size
    within, without = (
        cv2.distanceTransform(side.astype(np.uint8), cv2.DIST_L2, 3) for side in (solid, ~solid)
    )
    return cv2.GaussianBlur(within - without, (0, 0), 0.8)


def _relief(gear: _Gear, inside: np.ndarray, random: np.random.Generator) -> np.ndarray:
    share = gear.radius / gear.size
    recess = _ramp(share, 0.29, 0.32) - _ramp(share, 0.65, 0.68)
    return 2.2 * _ramp(inside, 0, 2.5) - random.uniform(0.8, 2) * recess


def _metal(gear: _Gear, random: np.random.Generator) -> np.ndarray:
    """Steel with the rings that a lathe leaves, and with harmless smudges."""
    rings = np.interp(gear.radius, np.arange(WIDTH), random.standard_normal(WIDTH))
    shade = 1 + 0.05 * rings.astype(np.float32) + 0.05 * _noise(24, random)
    return shade[..., None] * np.array(_METALS[random.integers(len(_METALS))], np.float32)


def _crack(gear: _Gear, random: np.random.Generator) -> np.ndarray:
    canvas, angle = np.zeros((HEIGHT, WIDTH), np.uint8), random.uniform(0, 2 * np.pi)
    shares = np.linspace(1, random.uniform(0.1, 0.3), 12)
    last, widest = gear.point(1, angle), random.uniform(4.5, 7)
    for number, share in enumerate(shares[1:]):
        angle += random.normal(0, 0.045 / share)
        here, width = gear.point(share, angle), max(round(widest * (1 - number / 14)), 1)
        cv2.line(canvas, *np.rint([last, here]).astype(int).tolist(), 255, width, cv2.LINE_AA)
        last = here
    return cv2.GaussianBlur(canvas.astype(np.float32) / 255, (0, 0), 0.6)


def _rust(gear: _Gear, random: np.random.Generator) -> np.ndarray:
    distance = gear.distance_to(random.uniform(0.35, 0.7), random.uniform(0, 2 * np.pi))
    ragged = 5 * _noise(10, random) + 4 * _noise(3, random)
    return 0.95 * _ramp(random.uniform(16, 34) - distance + ragged, -6, 6)


def _lit(
    gear: _Gear, height: np.ndarray, colour: np.ndarray, gloss: np.ndarray, lamp: float
) -> np.ndarray:
    down, across = np.gradient(height)
    facing = -(across * np.float32(np.cos(lamp)) + down * np.float32(np.sin(lamp)))
    diffuse = np.clip(0.72 + 0.7 * facing, 0.05, None) / np.sqrt(1 + down**2 + across**2)
    sheen = np.cos(gear.angle - lamp) ** 10  # turned metal shines in two opposite fans
    return colour * (0.68 * diffuse + 0.55 * sheen * gloss)[..., None]


def _belt(cover: np.ndarray, lamp: float, random: np.random.Generator) -> np.ndarray:
    ribs = np.sin(_ACROSS * random.uniform(0.25, 0.4) + random.uniform(0, 7))
    weave = 1 + 0.08 * ribs + 0.08 * _noise(40, random) + 0.04 * _noise(2, random)
    away = np.array([[1, 0, -6 * np.cos(lamp)], [0, 1, -6 * np.sin(lamp)]])
    shadow = cv2.GaussianBlur(cv2.warpAffine(cover, away, (WIDTH, HEIGHT)), (0, 0), 4)
    colour = np.array(_BELTS[random.integers(len(_BELTS))], np.float32)
    return (weave * (1 - 0.8 * shadow))[..., None] * 0.6 * colour


def _photographed(light: np.ndarray, night: bool, random: np.random.Generator) -> np.ndarray:
    off_centre = np.hypot(_ACROSS / WIDTH - 0.5, _DOWN / HEIGHT - 0.5)
    lamp = np.array((1, 0.55, 0.2) if night else (1, 1, 1), np.float32)
    exposure = random.uniform(0.6, 0.95) if night else random.uniform(0.8, 1.15)
    light = light * (1 - off_centre**2)[..., None] * lamp * exposure
    pixels = cv2.GaussianBlur(np.clip(light, 0, 1) ** (1 / _GAMMA), (0, 0), 0.5)
    pixels += (0.015 if night else 0.004) * random.standard_normal(pixels.shape, np.float32)
    return np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8)
