//! The ways to write a number that keeps to its limits.
//!
//! llguidance's own ranges allow no exponent, and not `0.9` below `0.95`, so these are made of the
//! bounds' digits. A number's *order* is the power of ten of its first digit that is not zero.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use serde_json::{Number, Value, json};

use super::lark::{Lark, literal};
use crate::worker::chat::schema::Limits;
use crate::worker::chat::template::python_float;

pub const INTEGER: &str = "/-?(0|[1-9][0-9]*)/";
pub const NUMBER: &str = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/";
const DECIMAL: &str = r"/(0|[1-9][0-9]*)(\.[0-9]+)?/";
const ZERO: &str = r"/0(\.0+)?/";
/// A double holds any number of such an order.
const ORDERS: RangeInclusive<i32> = -307..=307;
/// Of what stands before an exponent: from `0.025e1` to `2500e-4`.
const MANTISSA_ORDERS: RangeInclusive<i32> = -2..=3;
const MOST_DIGITS: usize = 40;

struct Bound {
    /// Rounded to a double.
    value: f64,
    /// Without zeros at either end.
    digits: String,
    order: i32,
    is_exclusive: bool,
}

/// Whether the limits can be followed, and some number keeps to them.
pub fn is_possible(is_integer: bool, limits: &Limits) -> bool {
    let Some([low, high]) = bounds(limits) else { return false };
    let (Some(low), Some(high)) = (low, high) else { return true };
    let step = limits.get("multipleOf").and_then(Value::as_f64).or(is_integer.then_some(1.0));
    let Some(step) = step else {
        return low.value < high.value
            || (low.value == high.value && !low.is_exclusive && !high.is_exclusive);
    };
    let step = if is_integer { step.max(1.0) } else { step };
    let inner = |bound: &Bound, side: f64| match side * bound.value / step {
        steps if bound.is_exclusive => steps.ceil() - 1.0,
        steps => steps.floor(),
    };
    -inner(&low, -1.0) <= inner(&high, 1.0)
}

/// The limits must be possible.
pub fn number(lark: &mut Lark, is_integer: bool, limits: &Limits) -> String {
    let step =
        limits.get("multipleOf").map(|step| step.as_number().and_then(|it| Bound::of(it, false)));
    let spelling = match step {
        None if is_integer => INTEGER.into(),
        None => NUMBER.into(),
        Some(Some(Bound { value, digits, order: order @ ..=0, .. }))
            if digits == "1" && value > 0.0 =>
        {
            let decimal = format!(r"/-?[0-9]+(\.[0-9]{{0,{}}}0*)?/ & {NUMBER}", -order);
            if is_integer { INTEGER.into() } else { decimal }
        }
        Some(_) => {
            let mut schema = Value::Object(limits.clone());
            schema["type"] = if is_integer { "integer" } else { "number" }.into();
            return lark.json(schema);
        }
    };
    let [low, high] = bounds(limits).unwrap_or_default();
    if low.is_none() && high.is_none() {
        return lark.terminal(spelling);
    }
    let has_exponents = spelling == NUMBER;
    let allows_zero = |bound: &Option<Bound>, side: f64| {
        bound
            .as_ref()
            .is_none_or(|it| side * it.value > 0.0 || (it.value == 0.0 && !it.is_exclusive))
    };
    let mut ways = Vec::new();
    if allows_zero(&low, -1.0) && allows_zero(&high, 1.0) {
        ways.push(format!(r#""-"? {ZERO} /([eE][+-]?[0-9]+)?/"#));
    }
    for (minus, side, near, far) in [("", 1.0, &low, &high), ("\"-\"", -1.0, &high, &low)] {
        if far.as_ref().is_none_or(|far| side * far.value > 0.0) {
            let near = near.as_ref().filter(|near| side * near.value > 0.0);
            let mut magnitudes = vec![without_exponent(near, far.as_ref())];
            magnitudes.extend(
                has_exponents.then(|| with_exponent(near, far.as_ref())).into_iter().flatten(),
            );
            ways.push(format!("{minus} ({})", magnitudes.join(" | ")));
        }
    }
    let any = ways.join(" | ");
    lark.terminal(if has_exponents { any } else { format!("({any}) & {spelling}") })
}

/// As a prompt shows it, and as models rewrite it.
pub fn spellings(number: &Number) -> impl Iterator<Item = String> {
    let mut all = BTreeSet::from([number.to_string()]);
    if number.is_f64()
        && let Some(float) = number.as_f64()
    {
        all.extend([python_float(float), float.to_string()]);
    }
    all.into_iter().map(|text| literal(&text))
}

/// The tightest on each side. `None` if one cannot be followed.
fn bounds(limits: &Limits) -> Option<[Option<Bound>; 2]> {
    let tightest = |inclusive, exclusive, side: f64| {
        // Draft 4 has a boolean there.
        let own = [(exclusive, true), (inclusive, limits.get(exclusive) == Some(&json!(true)))];
        let given = own.into_iter().filter_map(|(keyword, is_exclusive)| {
            let value = limits.get(keyword).filter(|value| !value.is_boolean())?;
            Some(value.as_number().and_then(|number| Bound::of(number, is_exclusive)))
        });
        let given = given.collect::<Option<Vec<_>>>()?;
        Some(given.into_iter().min_by(|a, b| (side * a.value).total_cmp(&(side * b.value))))
    };
    Some([
        tightest("minimum", "exclusiveMinimum", -1.0)?,
        tightest("maximum", "exclusiveMaximum", 1.0)?,
    ])
}

/// Magnitudes above zero that are between the bounds.
fn without_exponent(low: Option<&Bound>, high: Option<&Bound>) -> String {
    let beyond = |bound: &Bound, digits| {
        format!("({} | ({} & {digits}))", above_order(bound.order), of_order(bound.order))
    };
    let low =
        low.map_or(format!("~{ZERO}"), |low| beyond(low, low.digits_above(!low.is_exclusive)));
    let high =
        high.map(|high| format!(" & ~{}", beyond(high, high.digits_above(high.is_exclusive))));
    format!("({DECIMAL} & {low}{})", high.unwrap_or_default())
}

/// A bound limits the digits only of numbers of its own order.
fn with_exponent(low: Option<&Bound>, high: Option<&Bound>) -> Vec<String> {
    let first = low.map_or(*ORDERS.start(), |low| low.order + 1);
    let last = high.map_or(*ORDERS.end(), |high| high.order - 1);
    let mut classes = Vec::from_iter((first <= last).then(|| (first..=last, String::new())));
    for order in BTreeSet::from_iter(low.into_iter().chain(high).map(|bound| bound.order)) {
        let is_own = |bound: &&Bound| bound.order == order;
        let low = low.filter(is_own).map(|it| format!(" & {}", it.digits_above(!it.is_exclusive)));
        let high =
            high.filter(is_own).map(|it| format!(" & ~{}", it.digits_above(it.is_exclusive)));
        classes.push((order..=order, low.into_iter().chain(high).collect()));
    }
    let ways = classes.iter().flat_map(|(orders, digits)| {
        MANTISSA_ORDERS.map(move |own| {
            let exponents = exponents(orders.start() - own..=orders.end() - own);
            format!("({}{digits}) {exponents}", of_order(own))
        })
    });
    ways.collect()
}

fn of_order(order: i32) -> String {
    match order {
        0.. => format!(r"/[1-9][0-9]{{{order}}}(\.[0-9]+)?/"),
        _ => format!(r"/0\.0{{{}}}[1-9][0-9]*/", -order - 1),
    }
}

fn above_order(order: i32) -> String {
    match order {
        -1.. => format!("/[1-9][0-9]{{{}}}.*/", order + 1),
        _ => format!(r"/(0\.0{{0,{}}})?[1-9].*/", -order - 2),
    }
}

fn exponents(range: RangeInclusive<i32>) -> String {
    let of_sign = |sign: &str, side: i32| {
        let mut own: Vec<_> = range.clone().map(|it| side * it).filter(|&it| it >= 0).collect();
        own.sort();
        let tens = own.chunk_by(|a, b| a / 10 == b / 10).map(|ten| {
            let lead = if ten[0] < 10 { String::new() } else { (ten[0] / 10).to_string() };
            format!("{lead}[{}-{}]", ten[0] % 10, ten[ten.len() - 1] % 10)
        });
        (!own.is_empty()).then(|| format!("{sign}0{{0,2}}({})", Vec::from_iter(tens).join("|")))
    };
    let both: Vec<_> = [of_sign("-", -1), of_sign(r"\+?", 1)].into_iter().flatten().collect();
    format!("/[eE]({})/", both.join("|"))
}

impl Bound {
    /// `None` if it has too many digits, or no double is near it.
    fn of(number: &Number, is_exclusive: bool) -> Option<Self> {
        let text = number.to_string().to_lowercase();
        let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let mantissa = mantissa.trim_start_matches('-');
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = [whole, fraction].concat();
        let zeros = all.len() - all.trim_start_matches('0').len();
        let digits = all.trim_matches('0').to_owned();
        let order =
            whole.len() as i32 - 1 - zeros as i32 + i32::from(exponent.parse::<i16>().ok()?);
        let value = number.as_f64().filter(|&value| value != 0.0 || digits.is_empty())?;
        (digits.len() <= MOST_DIGITS).then_some(Self { value, digits, order, is_exclusive })
    }

    /// Decimals that would be above it if they were of its order.
    fn digits_above(&self, or_equal: bool) -> String {
        let mut same = String::new();
        let mut ways = Vec::new();
        for digit in self.digits.chars() {
            if digit < '9' {
                ways.push(format!("{same}[{}-9].*", char::from(digit as u8 + 1)));
            }
            same = format!(r"{same}{digit}\.?");
        }
        ways.push(same + if or_equal { ".*" } else { ".*[1-9].*" });
        format!("/[0.]*({})/", ways.join("|"))
    }
}
