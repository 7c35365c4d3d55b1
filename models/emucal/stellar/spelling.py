"""How catalogues spell bands, colours and errors in the names of their columns."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from itertools import product

# For each photometric system: the words that mark it in a column's name, and each band's stems.
_SYSTEMS = [
    (("bessell", "johnson"), {"U": ["u"], "B": ["b"], "V": ["v"]}),
    (("bessell", "cousins"), {"R": ["r", "rc", "r_c"], "I": ["i", "ic", "i_c"]}),
    (
        ("2m", "2mass", "tmass", "twomass"),
        {"J": ["j", "j_m"], "H": ["h", "h_m"], "Ks": ["ks", "k", "k_s", "ks_m", "k_m"]},
    ),
    (
        ("gaia", "dr2", "edr3", "dr3"),
        {
            "G": ["g", "phot_g_mean"],
            "BP": ["bp", "g_bp", "gbp", "phot_bp_mean"],
            "RP": ["rp", "g_rp", "grp", "phot_rp_mean"],
        },
    ),
    (("wise", "allwise"), {f"WISE_W{k}": [f"w{k}", f"w{k}mpro"] for k in "1234"}),
]
# Surveys whose bands share the letters ugrizy, so that a name must say which survey it means.
_SURVEYS = {
    "PS": ("grizy", ("ps", "ps1", "p1", "panstarrs", "meanpsf", "mean_psf")),
    "SDSS": ("ugriz", ("sdss", "sloan", "psfmag", "modelmag")),
}
_BEFORE_ERROR = ("e", "err", "magerr", "error", "sig", "sigma", "unc", "sd", "d")
_AFTER_ERROR = ("sd", "error", "err", "sig", "sigma", "unc", "uncertainty", "sigcom", "cmsig", "_e")
_ERRORS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        *(rf"{word}[ _.]?(.+)" for word in _BEFORE_ERROR),
        *(rf"(.+?)[ _.]?{word}" for word in _AFTER_ERROR),
        # As in w1sigmpro, j_msig_2mass and parallax_error_hip.
        r"(.+?)(?:sig|_error|_err)(mpro|_.+)",
    )
]
_LETTER = re.compile(r"(?:mag[ _]?)?([ugrizy])(?:[ _]?mag)?", re.IGNORECASE)
_MINUS = "-\N{MINUS SIGN}\N{EN DASH}"
_UNIT = re.compile(r"(?P<name>.*\S)\s*[(\[](?P<unit>[\w/%. ]+)[)\]]")
_UNIT_SUFFIX = re.compile(r"(?P<name>.+)_(?P<unit>mas|arcsec|uas|mmag)", re.IGNORECASE)
# Colours that are also written without anything between their bands.
_JOINED = ("U_B", "B_V", "V_R", "V_I", "R_I", "V_K", "J_H", "H_K", "J_K", "BP_RP")


def fold(name: str) -> str:
    """A name without its letter case, and with one kind of gap between its words."""
    return re.sub(rf"[{_MINUS}\s_.]+", "_", name.strip().casefold()).strip("_")


def split_unit(column: str) -> tuple[str, str]:
    """``("Plx", "mas")`` for ``Plx (mas)`` or ``Plx_mas``. The unit is empty if there is none."""
    found = _UNIT.fullmatch(column) or _UNIT_SUFFIX.fullmatch(column)
    # What stands in brackets in e_[Fe/H] or sigma(V) is no unit.
    if not found or fold(found["name"]) in _BEFORE_ERROR:
        return column, ""
    return found["name"], found["unit"].strip()


def _with_mag(stem: str) -> list[str]:
    return [stem, f"{stem}mag", f"{stem}_mag", f"mag{stem}", f"mag_{stem}"]


def _tagged(stem: str, tag: str) -> list[str]:
    pairs = [(stem, tag), (tag, stem), (f"{stem}mag", tag), (f"{stem}_mag", tag)]
    return [name for gap, pair in product(("", "_"), pairs) for name in _with_mag(gap.join(pair))]


@cache
def _spellings() -> dict[str, str]:
    """The band that each folded name means."""
    found: dict[str, str] = {}
    for tags, bands in _SYSTEMS:
        for band, stems in bands.items():
            names = [name for stem in stems for name in _with_mag(stem)]
            names += [name for pair in product(stems, tags) for name in _tagged(*pair)]
            found |= dict.fromkeys(names, band)
    for survey, (letters, tags) in _SURVEYS.items():
        for letter, tag in product(letters, tags):
            found |= dict.fromkeys(_tagged(letter, tag), f"{survey}_{letter}")
    return found


def known_band(name: str) -> str | None:
    """The band that ``name`` usually means: ``"Ks"`` for ``Kmag``, ``"PS_g"`` for ``g_ps``."""
    return _spellings().get(fold(name))


def error_stems(name: str) -> Iterator[str]:
    """The names of which ``name`` might be the error: ``"V"`` for ``e_V`` or ``uncV``."""
    for pattern in _ERRORS:
        if found := pattern.fullmatch(name):
            yield "".join(found.groups()).strip("()")


def sloan_letter(name: str) -> str | None:
    """The letter of a name such as ``r`` or ``GMAG``, which does not say its system."""
    return found[1] if (found := _LETTER.fullmatch(name)) else None


def has_minus(name: str) -> bool:
    """Whether a name is written as a difference, which leaves no doubt that it is a colour."""
    return any(sign in name for sign in _MINUS)


class Speller:
    """Reads the names in one table's header as bands and colours.

    The letters u, g, r, i, z and y serve several systems, so their meaning depends on the company
    that they keep in the header.

    Parameters
    ----------
    names : collection of str
        The table's columns.
    bands : collection of str
        The grid's bands. A band is returned under the grid's name for it, if the grid has it.
    """

    def __init__(self, names: Collection[str], bands: Collection[str]) -> None:
        self._own = {known: band for band in bands if (known := known_band(band))}
        self._own |= {band: band for band in bands}
        self._others = {
            name: band for band in bands if not known_band(band) for name in _with_mag(fold(band))
        }
        self._letters = self._read_letters(names)

    def _read_letters(self, names: Collection[str]) -> dict[str, str | None]:
        """What each letter means in this header. None leaves it unread."""
        parts = [part for name in names for part in re.split(f"[{_MINUS}]", name)]
        letters = {letter for part in parts if (letter := sloan_letter(part))}
        lower = {fold(part).removesuffix("mag").rstrip("_") for part in parts if part.islower()}
        meant: dict[str, str | None] = dict.fromkeys("ugrizy")
        # A header in one letter case hides the difference between G and g, or between R and r.
        in_capitals = letters >= set("GRIZ")
        if lower & {"bp", "rp", "gbp", "grp", "g_bp", "g_rp", "bp_rp"} and "z" not in letters:
            meant["g"] = "G"
        if "v" in lower and not {"g", "r"} <= letters and "b_y" not in map(fold, names):
            meant |= {"u": "U", "r": "R", "i": "I"}
        present = {letter.lower() for letter in letters if in_capitals or letter.islower()}
        offered = [survey for survey in _SURVEYS if f"{survey}_r" in self._own]
        complete = [survey for survey in offered if present >= set(_SURVEYS[survey][0])]
        if len(complete) == 1 or (len(offered) == 1 and len(present - {"y", "z"}) > 1):
            survey = (complete or offered)[0]
            meant |= {letter: f"{survey}_{letter}" for letter in _SURVEYS[survey][0]}
        meant |= {letter: letter for letter in meant if letter in self._own}
        if in_capitals:
            meant |= {letter.upper(): band for letter, band in meant.items()}
        return meant

    def is_unclear(self, name: str) -> bool:
        """Whether ``name`` is a letter whose photometric system the header does not show."""
        letter = sloan_letter(name)
        return letter is not None and letter not in "yY" and self._letters.get(letter, "") is None

    def band(self, name: str, *, beside: str | None = None) -> str | None:
        """The band called ``name``. In a colour, it stands ``beside`` another band."""
        if beside in ("BP", "RP") and fold(name) == "g":
            found: str | None = "G"
        elif (letter := sloan_letter(name)) in self._letters:
            found = self._letters[str(letter)]
        else:
            found = self._others.get(fold(name)) or known_band(name)
        return found and self._own.get(found, found)

    def colour(self, name: str) -> tuple[str, str] | None:
        """The two bands of a colour such as ``B-V``, ``bp_rp``, ``(G_BP - G_RP)`` or ``UB``."""
        name = name.strip("() ")
        name = next((c for c in _JOINED if c.replace("_", "") == name.upper()), name)
        gaps = rf"\s*[{_MINUS}]\s*" if has_minus(name) else r"_?minus_?|[\s_.]+"
        for gap in re.finditer(gaps, name):
            left, right = name[: gap.start()], name[gap.end() :]
            first = self.band(left, beside=known_band(right))
            second = self.band(right, beside=known_band(left))
            # VizieR's b_Gmag and r_Vmag are a bound on G and a reference for V.
            alike = ("mag" in left.casefold()) == ("mag" in right.casefold())
            if first and second and first != second and alike:
                return first, second
        return None
