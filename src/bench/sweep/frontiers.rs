//! The depths that a sweep visits.

use std::str::FromStr;

use anyhow::{Context as _, Result, bail, ensure};

const DEFAULT_STEP: usize = 2048;
const DEFAULT_MAX: usize = 65_536;
const MAX_FRONTIERS: usize = 10_000;

#[derive(Debug, Clone, PartialEq)]
pub enum Frontiers {
    Default,
    /// A few equal steps to this depth, or to the end of the context.
    UpTo(usize),
    Given(Vec<usize>),
}

impl Frontiers {
    pub fn within(&self, context: usize) -> Result<Vec<usize>> {
        const FEW_STEPS: usize = 8;
        ensure!(context > 0, "the memory leaves no room for a prompt beside --gen-tokens");
        let frontiers = match self {
            Self::Default => {
                return Ok(steps(
                    DEFAULT_STEP.min(context),
                    DEFAULT_MAX.min(context),
                    DEFAULT_STEP,
                ));
            }
            Self::UpTo(depth) => {
                let last = context.min(*depth);
                return Ok(steps(last.div_ceil(FEW_STEPS), last, last.div_ceil(FEW_STEPS)));
            }
            Self::Given(frontiers) => frontiers,
        };
        let last = frontiers[frontiers.len() - 1];
        ensure!(
            last <= context,
            "the frontier {last} lies past the context of {context} tokens; lower it, or raise --ctx-size"
        );
        Ok(frontiers.clone())
    }
}

impl FromStr for Frontiers {
    type Err = anyhow::Error;

    fn from_str(spec: &str) -> Result<Self> {
        if spec == "auto" {
            return Ok(Self::Default);
        }
        let numbers = |separator: char| -> Result<Vec<usize>> {
            let number = |text: &str| {
                text.trim()
                    .parse::<u32>()
                    .ok()
                    .filter(|&number| number > 0)
                    .map(|number| number as usize)
            };
            spec.split(separator)
                .map(|text| {
                    number(text).with_context(|| format!("`{text}` is not a count of tokens"))
                })
                .collect()
        };
        if !spec.contains(':') {
            let list = numbers(',')?;
            ensure!(list.is_sorted_by(|a, b| a < b), "each frontier must lie past the one before");
            return Ok(Self::Given(list));
        }
        let [start, max, step] = numbers(':')?[..] else {
            bail!("give START:MAX:STEP, or a list such as 2048,8192")
        };
        ensure!(start <= max, "START lies past MAX");
        ensure!((max - start) / step < MAX_FRONTIERS, "that makes over {MAX_FRONTIERS} frontiers");
        Ok(Self::Given(steps(start, max, step)))
    }
}

/// The last step is shorter if it must be, so that `max` itself is visited.
fn steps(start: usize, max: usize, step: usize) -> Vec<usize> {
    (start..max).step_by(step).chain([max]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_give_rising_frontiers_within_the_context() {
        let within = |spec: &str, context| spec.parse::<Frontiers>()?.within(context);
        assert_eq!(within("512:1300:512", 8192).unwrap(), [512, 1024, 1300]);
        assert_eq!(within("2048, 8192", 8192).unwrap(), [2048, 8192]);
        assert_eq!(within("auto", 5000).unwrap(), [2048, 4096, 5000]);
        assert_eq!(within("auto", 1000).unwrap(), [1000]);
        assert_eq!(within("auto", 1 << 20).unwrap().len(), 32);
        for bad in
            ["", "0:8:1", "8:4:1", "1:8", "1:8:0", "8,4", "4,4", "x", "9000", "1:4000000000:1"]
        {
            assert!(within(bad, 8192).is_err(), "{bad}");
        }
    }
}
