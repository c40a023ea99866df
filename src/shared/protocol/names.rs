//! Help with a name that was mistyped.

/// Of Jaro's similarity. It is what clap takes for a flag.
const NEAR: f64 = 0.7;

/// A question that names the three nearest, if any is near.
pub fn did_you_mean(
    typed: &str,
    known: impl IntoIterator<Item = impl AsRef<str>>,
) -> Option<String> {
    let typed = format!("{typed:.200}").to_lowercase();
    let rate = |name: &str| {
        let name = name.to_lowercase();
        let is_part = typed.len() > 2 && name.contains(&typed);
        strsim::jaro(&typed, &name).max(if is_part { 0.9 } else { 0.0 })
    };
    let mut rated: Vec<_> =
        known.into_iter().map(|name| (rate(name.as_ref()), name.as_ref().to_owned())).collect();
    rated.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
    rated.dedup();
    let near = rated.into_iter().take(3).filter(|(rating, _)| *rating > NEAR);
    let near: Vec<_> = near.map(|(_, name)| name).collect();
    (!near.is_empty()).then(|| format!("did you mean {}?", near.join(" or ")))
}
