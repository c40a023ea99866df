//! Parsers for the values of flags.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;

use crate::shared::paths::expand;
use crate::shared::protocol::AdapterFile;

/// `None` is as many as fit.
#[derive(Clone, Copy)]
pub struct Layers(pub Option<u32>);

pub fn count(min: u64, max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=max)
}

pub fn size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<ByteSize>();
    size.map(|size| size.0).map_err(|_| "give bytes, or a size such as 12MB or 4GiB".into())
}

/// Nobody means so few bytes of memory, so such a number lacks its unit.
pub fn memory(text: &str) -> Result<u64, String> {
    match text.trim().parse::<f64>() {
        Ok(number) if number > 0.0 && number < 1000.0 => {
            Err(format!("give a unit, such as {number}GB or {number}GiB"))
        }
        _ => size(text),
    }
}

pub fn memory_or_off(text: &str) -> Result<u64, String> {
    match text.trim().eq_ignore_ascii_case("off") {
        true => Ok(0),
        false => memory(text).map_err(|advice| format!("{advice}, or `off`")),
    }
}

/// nvidia-smi counts in MiB, so even a large number lacks its unit.
pub fn card_memory(text: &str) -> Result<u64, String> {
    match text.trim().parse::<u32>() {
        Ok(number @ 1000..1_000_000) => Err(format!("give a unit, such as {number}MiB")),
        _ => memory(text),
    }
}

pub fn adapter(text: &str) -> Result<AdapterFile, String> {
    let named = if Path::new(text).is_file() { None } else { text.split_once('=') };
    let path = expand(named.map_or(text, |(_, path)| path));
    let stem = || path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    Ok(AdapterFile {
        name: named.map_or_else(stem, |(name, _)| name.into()),
        is_named: named.is_some(),
        path,
    })
}

/// A pattern for tensors' names, and their device.
pub fn tensor_override(text: &str) -> Result<(String, String), String> {
    let parts =
        text.rsplit_once('=').filter(|(pattern, _)| pattern.is_ascii() && !pattern.is_empty());
    parts
        .map(|(pattern, device)| (pattern.into(), device.into()))
        .ok_or_else(|| "give REGEX=CPU".into())
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=1e8).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give a number of seconds above zero".into())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text.trim()).ok().filter(|it| !it.is_zero());
    duration
        .map_or_else(|| seconds(text), Ok)
        .map_err(|_| "give a duration such as 12h or 30d".into())
}

pub fn share(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|&share| share > 0.0 && share <= 1.0)
        .ok_or_else(|| "give a number above 0 and up to 1".into())
}

pub fn layers(text: &str) -> Result<Layers, String> {
    match text {
        "auto" | "-1" => Ok(Layers(None)),
        "all" => Ok(Layers(Some(u32::MAX))),
        count => count
            .parse()
            .map(|count| Layers(Some(count)))
            .map_err(|_| "give a count, `all` or `auto`".into()),
    }
}

/// Finds a bad path before the measurement, not after it.
pub fn plot_path(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        return Err("the plot is an SVG file, so its name must end in .svg".into());
    }
    match path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        Some(folder) => Err(format!("there is no folder {}", folder.display())),
        None => Ok(path.to_owned()),
    }
}
