//! A request's images, from base64 to the tokens that stand for them in a prompt.

use std::collections::HashMap;
use std::io::Cursor;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, Result, ensure};
use base64::prelude::*;
use image::imageops::FilterType;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use tracing::warn;

use super::length::LengthLimit;
use super::lexicon::Lexicon;
use crate::shared::llama::{Picture, Projector};
use crate::shared::protocol::{Error, Image, PromptCell, Token};

/// A phone's camera has 48 million.
const MAX_PIXELS: u64 = 52_000_000;
/// A projector scales the longer side, and must be left something of the shorter.
const MAX_ASPECT: u32 = 100;
/// Of the images in a request that have not been seen before.
const MAX_NEW_PIXELS: u64 = 1_000_000_000;
const MIN_SIDE: u32 = 4;
const REMEMBERED_IMAGES: usize = 4096;
const UNREADABLE: &str = "[An image was left out here: it could not be read.]";

/// Whether each file could be decoded to its end, by its hash. An agent sends each again at every turn.
#[derive(Default)]
pub struct SoundImages(Mutex<HashMap<blake3::Hash, Result<(), String>>>);

/// Each image's marker, with the tokens that take its place.
#[derive(Default)]
pub struct Pictures {
    stand_ins: Vec<(String, Vec<PromptCell>)>,
    _alive: Vec<Picture>,
}

impl SoundImages {
    pub fn read(
        &self,
        images: &[Image],
        lexicon: &Lexicon,
        limit: LengthLimit,
    ) -> Result<Pictures, Error> {
        let mut pictures = Pictures::default();
        let mut length = 0;
        let mut new_pixels = 0;
        for Image { marker, base64, asked_in } in images {
            let projector = lexicon.model.projector().context("this model reads only text");
            let cells = match (
                projector.and_then(|projector| self.picture(base64, projector, &mut new_pixels)),
                asked_in,
            ) {
                (Ok(picture), _) => {
                    let cells = picture.cells.clone();
                    pictures._alive.push(picture);
                    cells
                }
                (Err(_), _) if new_pixels > MAX_NEW_PIXELS => {
                    return Err(Error::invalid(
                        limit.field,
                        "its new images may have a billion pixels together",
                    ));
                }
                (Err(error), Some(field)) => {
                    return Err(Error::invalid(field, format!("cannot use the image: {error:#}")));
                }
                (Err(error), None) => {
                    warn!("a placeholder stands for an earlier image: {error:#}");
                    PromptCell::of_text(&lexicon.encode(UNREADABLE)).into()
                }
            };
            length += cells.len();
            if length > limit.context {
                return Err(Error::context_exceeded(limit.field, length, limit.context));
            }
            pictures.stand_ins.push((marker.clone(), cells));
        }
        Ok(pictures)
    }

    fn picture(
        &self,
        base64: &str,
        projector: &Projector,
        new_pixels: &mut u64,
    ) -> Result<Picture> {
        let letters: Vec<_> =
            base64.bytes().filter(|&byte| !byte.is_ascii_whitespace() && byte != b'=').collect();
        let file: Arc<[u8]> =
            BASE64_STANDARD_NO_PAD.decode(letters).context("it is not base64")?.into();
        let hash = blake3::hash(&file);
        let size = open(&file)?.2;
        let sound = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = sound().get(&hash).cloned();
        *new_pixels += if known.is_none() { u64::from(size[0]) * u64::from(size[1]) } else { 0 };
        ensure!(*new_pixels <= MAX_NEW_PIXELS);
        let verdict =
            known.unwrap_or_else(|| pixels(&file).map(drop).map_err(|error| format!("{error:#}")));
        if sound().len() >= REMEMBERED_IMAGES {
            sound().clear();
        }
        sound().insert(hash, verdict.clone());
        verdict.map_err(anyhow::Error::msg)?;
        projector.picture(hash, size, Box::new(move || pixels(&file)))
    }
}

impl Pictures {
    /// Tokenises a rendered prompt, with `encode` for the text between the images.
    pub fn encode(
        &self,
        mut text: &str,
        limit: LengthLimit,
        encode: impl Fn(&str) -> Vec<Token>,
    ) -> Result<Vec<PromptCell>, Error> {
        let mut cells = Vec::new();
        if !self.stand_ins.is_empty() {
            let finder =
                aho_corasick::AhoCorasick::new(self.markers()).expect("markers are few and short");
            while let Some(found) = finder.find(text) {
                cells.extend(PromptCell::of_text(&encode(&text[..found.start()])));
                cells.extend(&self.stand_ins[found.pattern()].1);
                text = &text[found.end()..];
                // A short text may name one image any number of times.
                if cells.len() > limit.context.min(1 << 24) {
                    return Err(Error::context_exceeded(limit.field, cells.len(), limit.context));
                }
            }
        }
        cells.extend(PromptCell::of_text(&encode(text)));
        Ok(cells)
    }

    pub fn markers(&self) -> impl Iterator<Item = &str> {
        self.stand_ins.iter().map(|(marker, _)| marker.as_str())
    }
}

/// Reads only its header. Returns its size when it is upright, too.
fn open(file: &[u8]) -> Result<(impl ImageDecoder, Orientation, [u32; 2])> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let format = image::guess_format(file).ok().filter(ImageFormat::reading_enabled);
    let format = format.context("it is not a PNG, JPEG, WebP or GIF")?;
    ensure!(format != ImageFormat::Jpeg || has_jpeg_ending(file), "it is cut short");
    let mut decoder = ImageReader::with_format(Cursor::new(file), format).into_decoder()?;
    let (width, height) = decoder.dimensions();
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_PIXELS,
        "it has {width} by {height} pixels, and the limit is {} million",
        MAX_PIXELS / 1_000_000
    );
    ensure!(
        width.min(height) > 0 && width.max(height) / width.min(height) <= MAX_ASPECT,
        "it is more than {MAX_ASPECT} times as long as it is wide"
    );
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let is_turned = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    let size = if is_turned { [height, width] } else { [width, height] };
    Ok((decoder, orientation, size.map(|side| side.max(MIN_SIDE))))
}

/// Upright, and on white where it is transparent.
fn pixels(file: &[u8]) -> Result<Vec<u8>> {
    let (decoder, orientation, [width, height]) = open(file)?;
    let mut image = DynamicImage::from_decoder(decoder).context("it is damaged or cut short")?;
    image.apply_orientation(orientation);
    if (image.width(), image.height()) != (width, height) {
        image = image.resize_exact(width, height, FilterType::Nearest);
    }
    if !image.color().has_alpha() {
        return Ok(image.into_rgb8().into_raw());
    }
    let on_white = |&image::Rgba([red, green, blue, alpha]): &image::Rgba<u8>| {
        [red, green, blue]
            .map(|shade| 255 - (u16::from(255 - shade) * u16::from(alpha) / 255) as u8)
    };
    Ok(image.into_rgba8().pixels().flat_map(on_white).collect())
}

/// The decoder would fill in what is missing with grey. A thumbnail has an ending of its own, so
/// the segments before the scan are stepped over.
fn has_jpeg_ending(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let mut rest = &file[2..];
    while let [0xff, kind, high, low, ..] = *rest
        && kind != START_OF_SCAN
    {
        let length =
            if kind == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    memchr::memmem::rfind(rest, &[0xff, 0xd9]).is_some()
}
