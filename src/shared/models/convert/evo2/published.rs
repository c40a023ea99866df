//! Evo2's published models. A file has no settings, so its RoPE follows from its name.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use tracing::warn;

use super::sizes::Sizes;
use crate::shared::llama::Header;

pub struct Published {
    name: &'static str,
    pub width: usize,
    pub layers: usize,
    pub inner: usize,
    rope: Rope,
}

#[derive(Clone, Copy)]
pub struct Rope {
    pub base: f32,
    pub scale: f32,
    pub trained_context: u32,
}

const SHORT_CONTEXT: u32 = 8192;
const LONGEST_CONTEXT: u32 = 1 << 20;
/// The others were trained with their input projections rounded to FP8, and are wrong without that.
const WIDTH_WITHOUT_FP8: usize = 4096;
const NEEDS_FP8: &str = "is accurate only with the FP8 rounding of NVIDIA's Transformer Engine, which longwick does not reproduce";

const ALL: [Published; 8] = [
    Published::new("evo2_7b", [4096, 32, 11264], 1e4, 128),
    Published::new("evo2_7b_262k", [4096, 32, 11008], 1e4, 32),
    Published::new("evo2_7b_base", [4096, 32, 11008], 1e4, 1),
    Published::new("evo2_7b_microviridae", [4096, 32, 11008], 1e4, 1),
    Published::new("evo2_1b_base", [1920, 25, 5120], 1e4, 1),
    Published::new("evo2_20b", [8192, 24, 22528], 1e6, 128),
    Published::new("evo2_40b", [8192, 50, 22528], 1e6, 128),
    Published::new("evo2_40b_base", [8192, 50, 21888], 1e6, 1),
];

impl Published {
    const fn new(
        name: &'static str,
        [width, layers, inner]: [usize; 3],
        base: f32,
        scale: u32,
    ) -> Self {
        let rope = Rope { base, scale: scale as f32, trained_context: SHORT_CONTEXT * scale };
        Self { name, width, layers, inner, rope }
    }

    /// The one whose name the file has. It is an error if that one cannot be served.
    pub fn named(file: &Path) -> Result<Option<&'static Self>> {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // The largest are published in parts, such as `evo2_40b.pt.part0`.
        let name = name.split_once(".pt").map(|(stem, _)| stem.replace('-', "_"));
        let found = ALL.iter().find(|model| name.as_deref() == Some(model.name));
        if let Some(model) = found {
            ensure!(!model.needs_fp8(), "{} {NEEDS_FP8}; use a 7B, such as evo2_7b", model.name);
        }
        Ok(found)
    }

    fn needs_fp8(&self) -> bool {
        self.width != WIDTH_WITHOUT_FP8
    }

    fn is_as_large_as(&self, sizes: &Sizes) -> bool {
        self.width == sizes.width && self.layers == sizes.layers.len()
    }
}

enum Identity {
    Known(&'static Published),
    /// It has this one's size, but not its name.
    Renamed(&'static Published),
    OfAnotherSize,
}

fn identify(file: &Path, sizes: &Sizes) -> Result<Identity> {
    let fits = |model: &&Published| model.is_as_large_as(sizes) && model.inner == sizes.inner;
    let alike = ALL.iter().find(|model| model.is_as_large_as(sizes));
    Ok(match (Published::named(file)?.filter(fits), alike) {
        (Some(model), _) => Identity::Known(model),
        (None, Some(model)) => Identity::Renamed(model),
        (None, None) => Identity::OfAnotherSize,
    })
}

/// What the GGUF states. `--rope-scale` has the last word.
pub fn rope_of(file: &Path, sizes: &Sizes) -> Result<Rope> {
    Ok(match identify(file, sizes)? {
        Identity::Known(model) => model.rope,
        Identity::Renamed(model) => {
            if model.needs_fp8() {
                warn!("this model has the size of {}, which {NEEDS_FP8}", model.name);
            }
            Rope { scale: 1.0, trained_context: SHORT_CONTEXT, ..model.rope }
        }
        Identity::OfAnotherSize => Rope { base: 1e4, scale: 1.0, trained_context: LONGEST_CONTEXT },
    })
}

/// Fails if only the user can know how the file's RoPE is scaled.
pub fn check_rope_is_known(file: &Path, sizes: &Sizes) -> Result<()> {
    match identify(file, sizes)? {
        Identity::Renamed(model) if model.needs_fp8() => bail!(
            "it has the size of {}, which {NEEDS_FP8}; if it was trained further without that, give its --rope-scale, which is 1 for a context of {SHORT_CONTEXT}",
            model.name
        ),
        Identity::Renamed(_) => bail!(
            "it has the size of Evo2 7B, but not a published name, which would tell how its RoPE is scaled; give --rope-scale: 128 for evo2_7b, 32 for evo2_7b_262k, or 1 for evo2_7b_base"
        ),
        _ => Ok(()),
    }
}

/// The same for a file that is gone, from the header of its conversion.
pub fn check_converted_rope(file: &Path, header: &Header) -> Result<()> {
    let has_its_rope =
        |model: &Published| model.rope.trained_context as usize == header.trained_context_tokens;
    let is_large = ALL.iter().any(|model| model.width == header.embedding_width);
    ensure!(
        !is_large || Published::named(file)?.is_some_and(has_its_rope),
        "its name does not tell how its RoPE is scaled; give --rope-scale"
    );
    Ok(())
}
