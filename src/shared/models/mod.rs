//! From the name that a user typed to GGUF files on this disk.

mod catalogue;
mod convert;
pub mod elsewhere;
mod fetch;
mod gguf;
mod hollow;
mod hub;
mod installed;
mod select;
mod sizes;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use tracing::warn;

pub use self::catalogue::{Catalogue, Entry, Flag};
use self::elsewhere::{Foreign, Store};
use self::fetch::Fetcher;
pub use self::fetch::{Fetching, Progress};
pub use self::hub::go_offline;
use self::hub::{CachedRepo, Reference};
pub use self::installed::{Installed, ModelsFolder};
use self::select::split_quant;
pub use self::sizes::Sizes;
use crate::shared::protocol::{Sampling, did_you_mean};

pub struct Library {
    pub catalogue: Catalogue,
    pub installed: ModelsFolder,
}

/// A model that is ready to load.
#[derive(Default)]
pub struct Resolved {
    pub name: String,
    pub aliases: Vec<String>,
    pub weights: Vec<PathBuf>,
    pub projector: Option<PathBuf>,
    pub sampling: Sampling,
    /// Later ones count before earlier ones.
    pub flags: Vec<Flag>,
    pub is_ollamas: bool,
}

enum Source {
    File(PathBuf),
    /// With the quant.
    Folder(PathBuf, Option<String>),
    /// An Evo2, with the quant.
    PyTorch(PathBuf, Option<String>),
    Hub(Reference),
    Foreign(Foreign),
}

impl Library {
    pub fn resolve(&self, typed: &str, fetching: Fetching) -> Result<Resolved> {
        let (source, entry) = self.parse(typed)?;
        let fetcher = Fetcher { installed: &self.installed, fetching };
        let short =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        // A lone file may lie beside another model's projector.
        let mut model = Resolved::default();
        let is_alone = matches!(source, Source::File(_));
        match source {
            Source::File(path) => {
                model.name = select::without_part_suffix(&short(&path));
                model.weights = local_parts(&path)?;
            }
            Source::Folder(folder, quant) => {
                model.name = short(&folder);
                model.weights = fetcher.in_folder(&folder, quant.as_deref())?;
            }
            Source::PyTorch(file, quant) => {
                model.name = select::without_part_suffix(&short(&file));
                model.weights = fetcher.of_pytorch(&file, quant.as_deref())?;
            }
            Source::Hub(reference) => {
                model.name = typed.into();
                model.weights = fetcher.on_hub(&reference)?;
            }
            Source::Foreign(foreign) => {
                (model.weights, model.flags) = foreign.read()?;
                model.name = foreign.name;
                model.aliases = foreign.aliases;
                model.is_ollamas = foreign.store == Store::Ollama;
            }
        }
        model.projector = projector_beside(&model.weights[0], is_alone || model.is_ollamas);
        // As a flag it would be required, and some of Ollama's are of its own kind.
        let theirs = model.flags.extract_if(.., |flag| flag.key == "mmproj").next();
        model.projector = model.projector.or(theirs.map(|flag| flag.values.concat().into()));
        if let Some(entry) = entry {
            let is_alias = entry.aliases.iter().any(|alias| alias.eq_ignore_ascii_case(typed));
            model.name = if is_alias { entry.name.clone() } else { typed.into() };
            model.aliases = entry.aliases.clone();
            model.sampling = entry.sampling;
            let has_own = |flag: &Flag| !serde_json::json!(entry.sampling)[&flag.key].is_null();
            model.flags.retain(|flag| !has_own(flag));
            model.flags.extend(entry.flags.iter().cloned());
        }
        Ok(model)
    }

    /// Fails for an Evo2 of which neither its name nor its entry tells how its RoPE is scaled.
    pub fn check_rope_is_known(&self, typed: &str) -> Result<()> {
        let sets_scale = |flag: &Flag| flag.key.replace('-', "_") == "rope_scale";
        match self.parse(typed)? {
            (_, Some(entry)) if entry.flags.iter().any(sets_scale) => Ok(()),
            (Source::PyTorch(file, quant), _) if !file.exists() => {
                let converted =
                    self.installed.matching(&file.to_string_lossy(), quant.as_deref())?;
                let check =
                    |model: &Installed| convert::check_converted_rope(&file, &model.weights);
                converted.iter().try_for_each(check)
            }
            (Source::PyTorch(file, _), _) => convert::check_rope_is_known(&file),
            _ => Ok(()),
        }
    }

    /// The drafter that the catalogue pairs with a model. The model serves without it if need be.
    pub fn paired_draft(&self, typed: &str, fetching: Fetching) -> Option<PathBuf> {
        let draft = self.entry(typed)?.0.draft.as_ref()?;
        let file = self.catalogue.path(draft);
        let resolved = self
            .resolve(file.to_str().filter(|_| file.is_file()).unwrap_or(draft), fetching)
            .inspect_err(|error| warn!("going without the drafter {draft}: {error:#}"));
        resolved.ok()?.weights.into_iter().next()
    }

    /// Whether it names a file or a folder of this machine, as a client over the network must not.
    pub fn is_path(&self, typed: &str) -> bool {
        let name = split_quant(typed).0;
        [typed, name].iter().any(|path| Path::new(path).is_file())
            || (self.entry(typed).is_none()
                && (looks_like_path(name) || Path::new(name).exists() || Path::new(typed).exists()))
    }

    /// The installed models that a name stands for; several, if it leaves the quant open.
    pub fn installed_as(&self, typed: &str) -> Result<Vec<Installed>> {
        let (name, quant) = split_quant(typed);
        // A folder that was converted may be gone by now.
        let found = self.installed.matching(name, quant)?;
        if !found.is_empty() {
            return Ok(found);
        }
        match self.parse(typed)?.0 {
            Source::File(path) => {
                bail!("{} is your own file, which longwick only reads", path.display())
            }
            Source::Foreign(model) => {
                bail!(
                    "{} belongs to {}, and longwick only reads it",
                    model.name,
                    model.store.name()
                )
            }
            Source::Folder(path, quant) | Source::PyTorch(path, quant) => {
                self.installed.matching(&path.to_string_lossy(), quant.as_deref())
            }
            Source::Hub(reference) => {
                self.installed.matching(&reference.source(), reference.quant.as_deref())
            }
        }
    }

    /// The shortest name that `resolve` and `installed_as` take for it.
    pub fn name_of(&self, model: &Installed) -> String {
        let entries = || {
            self.catalogue.entries.iter().filter(|entry| {
                entry.repo.as_ref().is_some_and(|repo| repo.eq_ignore_ascii_case(&model.source))
            })
        };
        let exact = entries().find(|entry| {
            entry.quant.as_ref().is_some_and(|quant| quant.eq_ignore_ascii_case(&model.quant))
        });
        let name = entries().next().map_or(&model.source, |entry| &entry.name);
        exact.map_or_else(|| format!("{name}:{}", model.quant), |entry| entry.name.clone())
    }

    /// Without the heads that only draft for a model.
    pub fn installed_names(&self) -> Result<Vec<String>> {
        let installed = self.installed.all()?.into_iter();
        let usable = installed.filter(|model| model.is_whole() && !model.is_head());
        Ok(usable.map(|model| self.name_of(&model)).collect())
    }

    /// The name of each model that can run without a download, with others that should reach it.
    pub fn on_this_machine(&self) -> Result<Vec<(String, Vec<String>)>> {
        let mut models = Vec::new();
        let mut installed = self.installed.all()?;
        installed.retain(|model| model.is_whole() && !model.is_head());
        for (at, model) in installed.iter().enumerate() {
            let is_first = installed[..at].iter().all(|other| other.source != model.source);
            let name = self.name_of(model);
            let full = format!("{}:{}", model.source, model.quant);
            let mut aliases = vec![format!("hf.co/{full}"), full];
            aliases.extend(
                is_first
                    .then(|| [format!("hf.co/{}", model.source), model.source.clone()])
                    .into_iter()
                    .flatten(),
            );
            aliases.retain(|alias| *alias != name && !model.source.starts_with('/'));
            // An entry with settings of its own is another model than its plain repository.
            if self.entry(&name).is_some_and(|(entry, _)| !entry.flags.is_empty()) {
                let plain = format!("{}:{}", model.source, model.quant);
                models.push((plain, std::mem::take(&mut aliases)));
            }
            // An entry that leaves the quant open means this one, and is listed in its place.
            match self.entry(&name).filter(|(entry, _)| entry.quant.is_none() && is_first) {
                Some((entry, _)) => {
                    models.push((entry.name.clone(), [aliases, vec![name]].concat()))
                }
                None => models.push((name, aliases)),
            }
        }
        let is_here = |entry: &&Entry| {
            entry.is_own
                && (entry.repo.is_none() || self.resolve(&entry.name, Fetching::Nothing).is_ok())
        };
        let own = self.catalogue.entries.iter().filter(is_here).map(|entry| entry.name.clone());
        for name in own.chain(elsewhere::all().into_iter().map(|model| model.name)) {
            if models.iter().all(|(known, _)| !known.eq_ignore_ascii_case(&name)) {
                models.push((name, Vec::new()));
            }
        }
        Ok(models)
    }

    /// With the quant that follows its name.
    fn entry<'a>(&self, typed: &'a str) -> Option<(&Entry, Option<&'a str>)> {
        let (name, quant) = split_quant(typed);
        let whole = self.catalogue.get(typed).map(|entry| (entry, None));
        whole
            .or_else(|| Some((self.catalogue.get(name)?, quant.filter(|&quant| quant != "latest"))))
    }

    fn parse(&self, typed: &str) -> Result<(Source, Option<&Entry>)> {
        let (name, quant) =
            if Path::new(typed).exists() { (typed, None) } else { split_quant(typed) };
        let path = Path::new(name);
        let foreign = || elsewhere::find(typed).map(Source::Foreign);
        if !path.is_file()
            && let Some((entry, quant)) = self.entry(typed)
        {
            // Ollama may have a model of this name, under a tag that is none of our quants.
            let tag = if self.catalogue.get(typed).is_none() { split_quant(typed).1 } else { None };
            let is_theirs =
                tag.is_some_and(|tag| entry.repo.is_none() || select::tag_of(tag).is_none());
            return match is_theirs.then(foreign).flatten() {
                Some(source) => Ok((source, None)),
                None => Ok((self.source_of(entry, quant)?, Some(entry))),
            };
        }
        let reference = Reference::parse(typed);
        let is_installed = |reference: &Reference| {
            let quant = reference.quant.as_deref();
            self.installed.matching(&reference.source(), quant).is_ok_and(|found| !found.is_empty())
        };
        let source = match reference {
            _ if path.exists() || self.was_converted(path) => local(path, quant)?,
            Some(reference) if is_installed(&reference) => Source::Hub(reference),
            Some(reference) if !looks_like_path(name) => {
                foreign().unwrap_or(Source::Hub(reference))
            }
            _ => foreign().with_context(|| self.explain_unknown(typed))?,
        };
        Ok((source, None))
    }

    /// An Evo2's file is large, and people delete it once it has been converted.
    fn was_converted(&self, path: &Path) -> bool {
        let records = |file: PathBuf| self.installed.matching(&file.to_string_lossy(), None);
        convert::is_pytorch(path)
            && located(path).and_then(records).is_ok_and(|all| !all.is_empty())
    }

    fn source_of(&self, entry: &Entry, quant: Option<&str>) -> Result<Source> {
        let name = &entry.name;
        let quant = quant.or(entry.quant.as_deref());
        if let Some(path) = entry.path.as_deref().map(|path| self.catalogue.path(path)) {
            let is_there = path.exists() || self.was_converted(&path);
            ensure!(is_there, "there is no {}, which is the path of `{name}`", path.display());
            return local(&path, quant);
        }
        if let Some(from) = &entry.from {
            ensure!(quant.is_none(), "`{name}` is {from} as it is, so it takes no quant or tag");
            let theirs = elsewhere::find(from).map(Source::Foreign);
            return theirs.with_context(|| {
                format!("`{name}` is from {from}, which neither Ollama nor LM Studio has")
            });
        }
        let reference =
            entry.repo.as_deref().and_then(Reference::parse).context("an entry has a source")?;
        Ok(Source::Hub(Reference {
            quant: quant.map(String::from).or(reference.quant),
            ..reference
        }))
    }

    fn explain_unknown(&self, typed: &str) -> String {
        let name = split_quant(typed).0;
        if looks_like_path(name) {
            return format!("there is no file or folder {name}");
        }
        let entries = self.catalogue.entries.iter();
        let installed = self.installed.all().unwrap_or_default();
        let known: Vec<_> = (entries.flat_map(|entry| entry.names().cloned()))
            .chain(installed.iter().map(|model| self.name_of(model)))
            .chain(elsewhere::all().into_iter().map(|model| model.name))
            .collect();
        let hint = did_you_mean(typed, &known).unwrap_or_else(|| "see `longwick list`".into());
        format!("`{typed:.200}` is not a catalogue name, a file, a folder or owner/repo; {hint}")
    }
}

/// `models/m.gguf` could be a repository too, but is far more likely a slip.
fn looks_like_path(name: &str) -> bool {
    let is_file = select::is_gguf(name) || convert::is_pytorch(Path::new(name));
    name.starts_with(['.', '/', '~'])
        || (is_file && !name.contains("://") && !name.contains(".co/"))
}

fn projector_beside(weights: &Path, is_alone: bool) -> Option<PathBuf> {
    let converted = Some(convert::projector_of(weights)).filter(|file| file.is_file());
    let snapshot = CachedRepo::holding(weights).map(|(_, snapshot)| snapshot);
    let is_its_own = |folder: &&Path| {
        !is_alone && select::list(folder).is_ok_and(|names| select::are_of_one_model(&names))
    };
    let folder = snapshot.or(weights.parent().filter(is_its_own));
    converted.or_else(|| Some(folder?.join(select::projector(&select::list(folder?).ok()?)?)))
}

fn local(path: &Path, quant: Option<&str>) -> Result<Source> {
    if path.is_dir() {
        return Ok(Source::Folder(path.canonicalize()?, quant.map(String::from)));
    }
    if convert::is_pytorch(path) {
        return Ok(Source::PyTorch(located(path)?, quant.map(String::from)));
    }
    ensure!(quant.is_none(), "{} is used as it is, so it takes no quant", path.display());
    Ok(Source::File(path.into()))
}

/// As a record names it. A link keeps its own name, which tells an Evo2's RoPE.
fn located(file: &Path) -> Result<PathBuf> {
    let folder = std::path::absolute(file)?.with_file_name("").canonicalize()?;
    Ok(folder.join(file.file_name().unwrap_or_default()))
}

fn local_parts(path: &Path) -> Result<Vec<PathBuf>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    ensure!(
        !name.ends_with(".safetensors"),
        "to convert {name}, give the folder that holds it and its config.json"
    );
    let parts: Vec<_> = select::parts(&name).iter().map(|part| path.with_file_name(part)).collect();
    match parts.iter().find(|part| !part.is_file()) {
        Some(missing) => bail!("a part of this split model is missing: {}", missing.display()),
        None => Ok(parts),
    }
}
