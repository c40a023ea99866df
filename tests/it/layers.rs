//! The source's modules import only downwards, as docs/architecture.md lists them.

use std::fs;
use std::path::{Path, PathBuf};

/// From the top.
const LAYERS: &str = "main cli http tune bench pool worker speech engine speculate plan seq2seq kv chat sampling cache models \
    device llama cores log report progress signals paths files testing protocol";

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().filter(|&kind| kind == "rs").map(|_| path.into()))
        }
    }
}

/// The modules that follow `crate::`, alone or in braces.
fn imports(source: &str) -> impl Iterator<Item = &str> {
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    source.split("crate::").skip(1).flat_map(move |path| match path.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(',').map(str::trim).collect(),
        None => Vec::from_iter(path.split(|letter| !is_in_name(letter)).next()),
    })
}

#[test]
fn no_module_imports_one_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let depth =
        |module: &str| LAYERS.split_whitespace().position(|layer| layer == module).expect(module);
    for file in sources(&root) {
        let top = Path::new(file.strip_prefix(&root).unwrap().iter().next().unwrap());
        let module = top.file_stem().unwrap().to_str().unwrap();
        for imported in imports(&fs::read_to_string(&file).unwrap()) {
            assert!(depth(imported) >= depth(module), "{file:?} imports {imported}");
        }
    }
}
