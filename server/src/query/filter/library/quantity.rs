//! Kubernetes' quantity library.

use num_bigint::{BigInt, Sign};

use super::{Library, meter};

/// Far more than any real quantity needs. They bound the arithmetic.
const MAX_TEXT: usize = 256;
const MAX_EXPONENT: i32 = 1000;
const NANOS_PER_UNIT: i64 = 1_000_000_000;

pub(super) const FUNCTIONS: Library = functions! {
    "quantity(string) Quantity" => |text: &str| Quantity::parse(text),
    "isQuantity(string) bool" => |text: &str| Quantity::parse(text).is_some(),
    // Kubernetes documents the first form, and implements the second.
    "Quantity.sign() int" => |it: &Quantity| it.nanos.sign().cmp(&Sign::NoSign),
    "sign(Quantity) int" => |it: &Quantity| it.nanos.sign().cmp(&Sign::NoSign),
    "Quantity.isInteger() bool" => |it: &Quantity| it.as_integer().is_some(),
    "Quantity.asInteger() int" => |it: &Quantity| it.as_integer(),
    "Quantity.asApproximateFloat() double" => |it: &Quantity| it.as_float(),
    "Quantity.add(Quantity) Quantity" => |a: &Quantity, b: &Quantity| a.plus(b, 1),
    "Quantity.sub(Quantity) Quantity" => |a: &Quantity, b: &Quantity| a.plus(b, -1),
    "Quantity.add(int) Quantity" => |a: &Quantity, b: i64| a.plus(&b.into(), 1),
    "Quantity.sub(int) Quantity" => |a: &Quantity, b: i64| a.plus(&b.into(), -1),
    "Quantity.isLessThan(Quantity) bool" => |a: &Quantity, b: &Quantity| a.nanos < b.nanos,
    "Quantity.isGreaterThan(Quantity) bool" => |a: &Quantity, b: &Quantity| a.nanos > b.nanos,
    "Quantity.compareTo(Quantity) int" => |a: &Quantity, b: &Quantity| a.nanos.cmp(&b.nanos),
};

#[derive(Clone, Debug)]
pub(in crate::query::filter) struct Quantity {
    nanos: BigInt,
    /// Kubernetes' `isInteger` goes by how a quantity was written: `1000m` and `1.5Gi` are none.
    is_written_as_integer: bool,
}

impl Quantity {
    fn parse(text: &str) -> Option<Self> {
        if !(1..=MAX_TEXT).contains(&text.len()) {
            return None;
        }
        let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let (decimal, binary) = exponents(suffix)?;
        meter::charge_units(text.len() + decimal.unsigned_abs() as usize / 8)?;

        let digits = format!("0{whole}{fraction}").parse::<BigInt>().ok()? << binary;
        let scale = decimal - fraction.len() as i32;
        let power = BigInt::from(10).pow((scale + 9).unsigned_abs());
        // What is finer than a nano is rounded up.
        let mut nanos = if scale >= -9 { digits * power } else { (digits + &power - 1) / power };
        if binary > 0 {
            nanos = nanos.min(Self::from(i64::MAX).nanos);
        }
        // Past these lengths Kubernetes does not even try to use an integer.
        let max_digits = if binary > 0 { 14 - binary * 3 / 10 } else { 18 };
        let digits = whole.trim_start_matches('0').len().max(1) + fraction.len();
        Some(Self {
            nanos: if text.starts_with('-') { -nanos } else { nanos },
            is_written_as_integer: scale >= 0 && digits as i32 <= max_digits,
        })
    }

    fn plus(&self, other: &Self, sign: i32) -> Self {
        let is_written_as_integer = match (self.nanos.sign(), other.nanos.sign()) {
            (_, Sign::NoSign) => self.is_written_as_integer,
            (Sign::NoSign, _) => other.is_written_as_integer,
            _ => self.is_written_as_integer && other.is_written_as_integer,
        };
        Self { nanos: &self.nanos + &other.nanos * sign, is_written_as_integer }
    }

    fn as_integer(&self) -> Option<i64> {
        i64::try_from(&self.nanos / NANOS_PER_UNIT).ok().filter(|_| self.is_written_as_integer)
    }

    fn as_float(&self) -> Option<f64> {
        meter::charge_units(self.bytes())?;
        format!("{}e-9", self.nanos).parse().ok()
    }

    pub(super) fn bytes(&self) -> usize {
        self.nanos.bits() as usize / 8
    }
}

impl From<i64> for Quantity {
    fn from(units: i64) -> Self {
        Self { nanos: BigInt::from(units) * NANOS_PER_UNIT, is_written_as_integer: true }
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The powers of ten and of two that a suffix stands for.
fn exponents(suffix: &str) -> Option<(i32, i32)> {
    let decimal = (-3..).zip(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]);
    let binary = (1..).zip(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]);
    let mut named =
        decimal.map(|(n, it)| (it, (3 * n, 0))).chain(binary.map(|(n, it)| (it, (0, 10 * n))));
    named.find(|(name, _)| *name == suffix).map(|(_, exponents)| exponents).or_else(|| {
        let exponent = suffix.strip_prefix(['e', 'E'])?.parse().ok()?;
        (-MAX_EXPONENT..=MAX_EXPONENT).contains(&exponent).then_some((exponent, 0))
    })
}
