//! LM Studio's store, which has a folder for each `publisher/repository`.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Foreign, Store};
use crate::shared::files;
use crate::shared::models::select;
use crate::shared::paths::expand;

pub fn list() -> Vec<Foreign> {
    let root = root();
    let relative = |path: &Path| Some(path.strip_prefix(&root).ok()?.to_str()?.to_owned());
    let paths: Vec<_> = files::walk(&root, 4).iter().filter_map(|path| relative(path)).collect();
    let mut models: Vec<Foreign> = Vec::new();
    let mut firsts = select::gguf_models(&paths);
    firsts.sort_by_key(|&path| {
        (path.split('/').take(2).collect::<Vec<_>>(), select::preference(path))
    });
    for path in firsts {
        let [publisher, repo, file] = path.splitn(3, '/').collect::<Vec<_>>()[..] else { continue };
        let quant = select::quant_of(file);
        let lower = repo.to_lowercase();
        let full = format!("{publisher}/{repo}");
        let key = lower.trim_end_matches("-gguf");
        // Its own API calls a model by the key, with `@quant` where there are several.
        let mut aliases = vec![path.clone(), select::without_part_suffix(file)];
        for name in [&full, &format!("{publisher}/{key}"), repo, key] {
            aliases.extend([name.into(), format!("{name}@{quant}"), format!("{name}:{quant}")]);
        }
        let name = format!("{full}:{quant}");
        let name = if models.iter().any(|other| other.name == name) { path.clone() } else { name };
        models.push(Foreign { store: Store::LmStudio, name, aliases, file: root.join(path) });
    }
    models
}

fn root() -> PathBuf {
    let moved = files::read_text(&expand("~/.lmstudio-home-pointer"));
    let home = moved.map_or_else(|_| expand("~/.lmstudio"), |home| home.trim().into());
    let settings: Value = files::read_json(&home.join("settings.json")).unwrap_or_default();
    settings["downloadsFolder"].as_str().map_or_else(|| home.join("models"), PathBuf::from)
}
