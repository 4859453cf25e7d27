"""From a column of text to numbers, dates, truth values or labels, by its own values alone."""

import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from workers.data.formats.table import FileTable, Kind, Options
from workers.data.formats.text.dates import DATE, parse_dates
from workers.data.formats.text.numbers import NUMBER, matches, normalize, parse_numbers
from workers.data.gaps import mark_gaps

Mask = NDArray[np.bool_]

MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n")
# Among words, these may well be labels.
MISSING_NUMBER = (*MISSING, "none", "nat", "nil", "n.a.", "-nan", "--", *"?.-\u2013\u2014")
_PADDING = " \t\r\n\0\u00a0\u202f\u3000"
_IP_ADDRESS = r"\.".join([r"(25[0-5]|2[0-4]\d|1?\d?\d|0[1-9]\d|00[1-9])"] * 4)
_NUMBER = "|".join(NUMBER.values())
_SAMPLE_VALUES = 200
_NEVER_REPEATING = 2000  # rows, after which a search for repeats is not worth its time
_MOST_SPELLINGS = 10_000


class Cells:
    """Infers one column's type, and writes its notes, dialect and spellings into `table`.

    Row i holds `texts[codes[i]]`. `values` are the texts that are not missing, as `is_value` marks.
    """

    def __init__(
        self, name: str, column: Any, kind: Kind | None, table: FileTable, options: Options
    ):
        self.name, self.kind, self.table, self.options = name, kind, table, options
        column = column.cast(pa.large_string())
        if len(column[:_NEVER_REPEATING].unique()) == _NEVER_REPEATING:
            texts, self.codes = column.combine_chunks(), np.arange(len(column))
        else:
            encoded = column.dictionary_encode().combine_chunks()
            texts, self.codes = encoded.dictionary, encoded.indices.to_numpy()
        self.texts = pc.utf8_trim(texts, _PADDING)
        self.is_value = self._other_than(MISSING_NUMBER)
        self.values = self.texts.filter(self.is_value)

    def read(self, delimiter: str) -> np.ndarray:
        sample, parsed = self.values[:_SAMPLE_VALUES], None
        if self.kind == "text":
            return self._labels()
        if len(sample) == 0:
            return np.full(len(self.codes), np.nan)
        if self.kind == "date" or (self.kind is None and matches(sample, DATE).any()):
            parsed = self._dates()
        elif matches(sample, "true|false").all() and len(sample) < _SAMPLE_VALUES:
            parsed = matches(sample, "true")
        if parsed is None and (self.kind or matches(normalize(sample)[0], _NUMBER).any()):
            parsed = self._numbers(delimiter)
        if parsed is None:
            return self._labels()
        if self.name == self.options.target and len(parsed) <= _MOST_SPELLINGS:
            for value, text in zip(parsed.tolist(), self.values.to_pylist(), strict=True):
                self.table.spellings.setdefault(value, text)
        padded = np.zeros(len(self.texts), parsed.dtype)
        padded[self.is_value] = parsed
        return mark_gaps(padded, ~self.is_value).take(self.codes)

    def _labels(self) -> np.ndarray:
        labels = self.texts.to_numpy(zero_copy_only=False)
        accented = ~np.asarray(pc.string_is_ascii(self.texts), dtype=bool)
        labels[accented] = [unicodedata.normalize("NFC", label) for label in labels[accented]]
        labels[~self._other_than(("",) if self.name in self.options.text else MISSING)] = None
        return np.asarray(labels.take(self.codes))

    def _dates(self) -> np.ndarray | None:
        moments = parse_dates(self.values)
        fits = {order: ~np.isnat(found) for order, found in moments.items()}
        if not self._mostly(is_date := fits["dmy"] | fits["mdy"], "dates"):
            return None
        differs = is_date & (moments["dmy"] != moments["mdy"])
        # Nobody writes the month first between dots.
        is_sure = bool(matches(self.values, r"\d+\..*")[differs].all())
        default = "dmy" if is_sure else self.options.dialect.get("date_order")
        order = self._choose("date_order", fits, differs, default, is_sure)
        self._refuse_misfits(fits[order], f"a date ({order})" if differs.any() else "a date")
        return moments[order]

    def _numbers(self, delimiter: str) -> np.ndarray | None:
        digits, unit = normalize(self.values)
        fits = {mark: matches(digits, pattern) for mark, pattern in NUMBER.items()}
        if not self.kind and self._stays_text(digits, fits, delimiter):
            return None
        self._refuse_misfits(fits["."] | fits[","], "a number")
        has_comma = matches(digits, ".*,.*").any()
        is_sure = delimiter == "," and not has_comma
        is_usually_point = delimiter == "," or (delimiter != ";" and not has_comma)
        known = None if is_sure else self.options.dialect.get("decimal")
        default = known or ("." if is_usually_point else None)
        mark = self._choose("decimal", fits, matches(digits, ".*[.,].*"), default, is_sure)
        self._refuse_misfits(fits[mark], f"a number with the decimal mark {mark!r}")
        numbers, is_rounded = parse_numbers(digits, mark)
        if not self.kind and self._note_as_text(is_rounded, "has more digits than a float holds"):
            return None
        if not self.kind and matches(self.values, r"\d+(\.\d+){3}").all():
            self._note("is read as numbers; if it holds addresses, pass --text")
        if unit.isalpha() and not self.kind:
            self._note(f"is read as amounts of {unit}; if not, pass --text")
        if unit == "%":
            is_percentage = matches(self.values, ".*[%\uff05].*")
            if (abs(numbers[~is_percentage]) >= 1).any():
                self._note("mixes percentages with bare numbers: 5% is 0.05, and 6 is 6")
            return np.where(is_percentage, numbers / 100, numbers)
        return numbers

    def _stays_text(self, digits: Any, fits: dict[str, Mask], delimiter: str) -> bool:
        # 192.168.100.200 is also a number with points between thousands, but few of those are
        # addresses, so the values with several points decide by majority.
        is_address = matches(self.values, _IP_ADDRESS)
        if (is_address & fits[","]).any() and (
            2 * is_address.sum() >= matches(self.values, r"\d+\.\d+\..*").sum()
        ):
            return bool(is_address.all()) or self._note_as_text(is_address, "is an IP address")
        if not self._mostly(fits["."] | fits[","], "numbers"):
            return True
        if matches(digits, r"[-+]?\d+").all():
            is_code = matches(digits, r"0\d+|.?\d{19,}")
            return self._note_as_text(is_code, "has leading zeros or over 18 digits")
        if delimiter == "," and not self.options.decimal and fits[","].sum() > fits["."].sum():
            needs_comma = fits[","] & ~fits["."]
            return self._note_as_text(needs_comma, "is a number only if you pass --decimal ,")
        return False

    def _note_as_text(self, odd: Mask, reason: str) -> bool:
        """Whether any value is `odd`, and so keeps the column as text. The first is reported."""
        if odd.any():
            self.table.notes.append(f"{self._cite(odd)} {reason} (so the column is read as text).")
        return bool(odd.any())

    def _choose(
        self, option: str, fits: dict[str, Mask], differs: Mask, default: str | None, is_sure: bool
    ) -> str:
        """The user's convention, else the one that fits more values, else the default."""
        choice, other = sorted(fits, key=lambda choice: -fits[choice].sum())
        if (given := getattr(self.options, option)) or not differs.any():
            return given or choice
        if (fits[choice] == fits[other]).all():
            flag = "--" + option.replace("_", "-")
            problem = f"{self._cite(differs)} can be read in two ways"
            if not default:
                raise ValueError(f"{problem}. Pass {flag} {choice} or {flag} {other}")
            choice, other = default, other if default == choice else choice
            if not is_sure:
                self.table.notes.append(f"{problem}; if {choice!r} is wrong, pass {flag} {other}")
        if self.table.dialect.setdefault(option, choice) != choice:
            self.table.dialect[option] = ""  # The file's columns disagree.
        return choice

    def _mostly(self, fit: Mask, what: str) -> bool:
        """Whether the values that do not fit are so few that they are errors, not labels."""
        if self.kind or fit.all():
            return True
        counts = np.bincount(self.codes, minlength=len(self.texts))[self.is_value]
        share = counts[fit].sum() / counts.sum()
        if share >= 0.9 or ((~fit).sum() <= 3 and (share >= 0.5 or fit.sum() >= 10)):
            return True
        self._note(f"mixes {what} with other text, so it is read as text")
        return False

    def _refuse_misfits(self, fit: Mask, wanted: str) -> None:
        if not fit.all():
            reason = "as in training" if self.kind else "as others in the column are"
            labels = "" if self.kind else f", or --text {self.name!r} if the column holds labels"
            raise ValueError(
                f"{self._cite(~fit)} is not {wanted}, {reason}. Correct it, delete the line if it "
                f"holds units, or pass --missing with this value if it stands for none{labels}."
            )

    def _other_than(self, spellings: tuple[str, ...]) -> Mask:
        unwanted = pa.array([*spellings, *map(str.lower, self.options.missing)])
        return ~np.asarray(pc.is_in(pc.utf8_lower(self.texts), unwanted), dtype=bool)

    def _cite(self, among: Mask) -> str:
        """The first of these values, with its line and column."""
        place = int(among.argmax())
        row = int(np.argmax(self.codes == np.flatnonzero(self.is_value)[place]))
        value = self.values[place].as_py()[:60]
        return f"{self.table.locate(row).capitalize()}, column {self.name!r}: {value!r}"

    def _note(self, remark: str) -> None:
        self.table.notes.append(f"Column {self.name!r} {remark}.")
