//! How long a step takes, by its width and the depth of the context, as lately measured.

use std::collections::{BTreeMap, VecDeque};

/// A median of this many ignores a step that the system interrupted.
const KEPT: usize = 5;
/// A width that has not been tried for this many steps counts as unknown, so it may be tried again.
const LIFETIME: u64 = 512;
/// What one more token is hoped to add to the narrowest step, until a wider one has been measured.
const HOPED_SHARE: f64 = 0.1;

#[derive(Default)]
pub struct Costs {
    /// By depth class and width.
    measured: BTreeMap<(u32, usize), Measured>,
    steps: u64,
}

#[derive(Default)]
struct Measured {
    latest: VecDeque<f64>,
    median: f64,
    at_step: u64,
}

/// Milliseconds by width, at one depth.
pub struct Curve(Vec<(usize, f64)>);

impl Costs {
    pub fn record(&mut self, depth: usize, width: usize, millis: f64) {
        self.steps += 1;
        self.measured.retain(|_, measured| measured.at_step + LIFETIME > self.steps);
        let measured = self.measured.entry((class(depth), width)).or_default();
        measured.latest.push_front(millis);
        measured.latest.truncate(KEPT);
        let mut sorted = Vec::from(measured.latest.clone());
        sorted.sort_by(f64::total_cmp);
        (measured.median, measured.at_step) = (sorted[(sorted.len() - 1) / 2], self.steps);
    }

    /// `None` until a step of exactly `plain_width` has been measured, to compare the others with.
    pub fn curve(&self, depth: usize, plain_width: usize) -> Option<Curve> {
        let known = self.measured.range((class(depth), plain_width)..(class(depth) + 1, 0));
        let mut points: Vec<_> =
            known.map(|(&(_, width), measured)| (width, measured.median)).collect();
        let &(_, plain) = points.first().filter(|(width, _)| *width == plain_width)?;
        // A step costs no more than any wider one, but never less than a plain one.
        let mut ceiling = f64::INFINITY;
        for (_, millis) in points[1..].iter_mut().rev() {
            ceiling = millis.max(plain).min(ceiling);
            *millis = ceiling;
        }
        Some(Curve(points))
    }
}

impl Curve {
    /// Along straight lines between the measured widths, and beyond them along their trend.
    pub fn millis(&self, width: usize) -> f64 {
        let (first, last) = (self.0[0], self.0[self.0.len() - 1]);
        let around = self.0.windows(2).find(|pair| width <= pair[1].0);
        let (from, to) = around.map_or((first, last), |pair| (pair[0], pair[1]));
        let slope = match to.0 - from.0 {
            0 => HOPED_SHARE * from.1 / from.0 as f64,
            apart => (to.1 - from.1) / apart as f64,
        };
        from.1 + slope * (width - from.0) as f64
    }
}

/// Depths up to twice each other cost much the same.
fn class(depth: usize) -> u32 {
    depth.max(512).ilog2()
}
