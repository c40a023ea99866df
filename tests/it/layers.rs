//! The source's modules import only downwards, as docs/architecture.md lists them, and the files of
//! a module do not import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// From the top. A path counts as the longest of these that it begins with.
const LAYERS: &str = "main cli server/http tune bench server/pool server worker worker/speech \
    worker/engine worker/speculate worker/plan worker/networks worker/kv worker/chat worker/sampling \
    shared/cache shared/models shared/device shared/llama shared/kernels shared/cores shared/log \
    shared/report shared/progress shared/signals shared/paths shared/files shared/testing \
    shared/protocol shared";
const WITHOUT_CIRCLES: [&str; 4] =
    ["server/http", "shared/llama", "shared/models/convert", "worker/chat"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each file's module, as a path, with its text up to its tests.
fn modules(folder: &Path) -> Vec<(PathBuf, String)> {
    let files = walkdir::WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    let read = |file: PathBuf| {
        let text = fs::read_to_string(&file).unwrap();
        let module = file.strip_prefix(root()).unwrap().with_extension("");
        let module = if module.ends_with("mod") { module.parent().unwrap().into() } else { module };
        (module, text.split("\nmod tests {").next().unwrap().to_owned())
    };
    files.filter(|file| file.extension().is_some_and(|kind| kind == "rs")).map(read).collect()
}

/// What its `use` lines name within the crate. rustfmt leaves at most one pair of braces in each.
fn imports(module: &Path, text: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for line in text.split("use ").skip(1).filter_map(|rest| rest.split(';').next()) {
        let (start, names) = line.split_once('{').unwrap_or((line, ""));
        if !["crate::", "super::", "self::"].iter().any(|ours| start.starts_with(ours)) {
            continue;
        }
        let mut path = module.to_owned();
        for part in start.split("::") {
            match part {
                "crate" => path.clear(),
                "super" => _ = path.pop(),
                "self" | "" => {}
                name => path.push(name),
            }
        }
        found.extend(
            names.trim_end_matches(['}', ',', '\n']).split(',').map(|name| path.join(name.trim())),
        );
    }
    found
}

#[test]
fn no_module_imports_one_above_it() {
    let depth = |path: &Path| {
        let layers =
            LAYERS.split_whitespace().enumerate().filter(|(_, layer)| path.starts_with(layer));
        layers
            .max_by_key(|(_, layer)| layer.len())
            .unwrap_or_else(|| panic!("{path:?} is in no layer"))
            .0
    };
    for (module, text) in modules(&root()) {
        for imported in imports(&module, &text) {
            assert!(depth(&imported) >= depth(&module), "{module:?} imports {imported:?}");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    for folder in WITHOUT_CIRCLES.map(Path::new) {
        let modules = modules(&root().join(folder));
        let child = |path: &Path| Some(path.strip_prefix(folder).ok()?.iter().next()?.to_owned());
        // A name that the folder passes on belongs to the file that it comes from.
        let (_, own) = modules.iter().find(|(module, _)| module == folder).unwrap();
        let passed_on =
            imports(folder, &own.replace("pub use ", "use self::").replace("self::self", "self"));
        let home_of = |name| {
            let source =
                passed_on.iter().find(|path| path.starts_with(folder) && path.ends_with(&name));
            source.and_then(|path| child(path)).unwrap_or(name)
        };
        let mut needs = BTreeMap::<_, BTreeSet<_>>::new();
        for (module, text) in &modules {
            let Some(importer) = child(module) else { continue };
            let imported =
                imports(module, text).into_iter().filter_map(|path| child(&path)).map(home_of);
            needs
                .entry(importer.clone())
                .or_default()
                .extend(imported.filter(|name| *name != importer));
        }
        while let Some(leaf) =
            needs.keys().find(|name| !needs[*name].iter().any(|needed| needs.contains_key(needed)))
        {
            needs.remove(&leaf.clone());
        }
        assert!(
            needs.is_empty(),
            "in {folder:?}, these are in a circle or above one: {:?}",
            needs.keys()
        );
    }
}
