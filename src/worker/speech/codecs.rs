//! Turns a track's packets into samples: Opus through libopus, and all else through Symphonia.

use anyhow::{Context as _, Result, bail};
use opus::MSDecoder;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_OPUS};
use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::packet::Packet;

/// Whatever it was recorded at.
const OPUS_RATE: usize = 48_000;
/// 120 ms.
const LONGEST_OPUS_PACKET: usize = 5760;

pub enum Decoder {
    Opus { streams: MSDecoder, channels: usize },
    Other(Box<dyn AudioDecoder>),
}

pub struct Layout {
    pub rate: usize,
    pub channels: usize,
}

impl Decoder {
    pub fn new(mut codec: AudioCodecParameters) -> Result<Self> {
        let header = codec.extra_data.as_deref().unwrap_or_default();
        if codec.codec == CODEC_ID_OPUS {
            return Self::opus(header).context("its Opus header is damaged");
        }
        if codec.codec == CODEC_ID_AAC
            && let Some(core) = aac_core(header)
        {
            codec.extra_data = Some(core.into());
        }
        let channels = codec.channels.as_ref().map_or(0, |channels| channels.count());
        let made = symphonia::default::get_codecs()
            .make_audio_decoder(&codec, &AudioDecoderOptions::default());
        made.map(Self::Other)
            .with_context(|| format!("its {channels} channels of sound cannot be decoded"))
    }

    /// RFC 7845, section 5.1, has the header's layout.
    fn opus(header: &[u8]) -> Result<Self> {
        let channels = usize::from(*header.get(9).context("it is cut short")?);
        let (streams, coupled, mapping) = match header.get(18..) {
            Some([0, ..]) if matches!(channels, 1 | 2) => (1, channels as u8 - 1, &[0, 1][..]),
            Some([1..=255, streams, coupled, mapping @ ..]) => (*streams, *coupled, mapping),
            _ => bail!("it does not say which stream has which channel"),
        };
        let mapping = mapping.get(..channels).context("it is cut short")?;
        let streams = MSDecoder::new(OPUS_RATE as u32, streams, coupled, mapping)?;
        Ok(Self::Opus { streams, channels })
    }

    /// Replaces `samples` with the packet's, of all channels in turn.
    pub fn decode(&mut self, packet: &Packet, samples: &mut Vec<f32>) -> Result<Layout> {
        match self {
            Self::Opus { streams, channels } => {
                samples.resize(LONGEST_OPUS_PACKET * *channels, 0.0);
                let length = streams.decode_float(&packet.data, samples, false)?;
                let end = length.saturating_sub(packet.trim_end.get() as usize);
                samples.truncate(end * *channels);
                samples.drain(..end.min(packet.trim_start.get() as usize) * *channels);
                Ok(Layout { rate: OPUS_RATE, channels: *channels })
            }
            Self::Other(decoder) => {
                let decoded = decoder.decode(packet)?;
                decoded.copy_to_vec_interleaved(samples);
                Ok(Layout { rate: decoded.spec().rate() as usize, channels: decoded.num_planes() })
            }
        }
    }
}

/// Symphonia refuses HE-AAC. But that is plain AAC with hints for the treble and the stereo, which
/// speech can do without, so this gives the header of the plain part.
fn aac_core(header: &[u8]) -> Option<[u8; 2]> {
    const PLAIN: u16 = 2;
    const WITH_TREBLE: u16 = 5;
    const WITH_STEREO: u16 = 29;
    /// The rate is then spelled out, in more bits.
    const ODD_RATE: u16 = 15;
    // Five bits of kind, four of rate, four of channels, and three that depend on the kind.
    let bits = u16::from_be_bytes(*header.first_chunk()?);
    let core = match bits >> 11 {
        _ if bits >> 7 & 15 == ODD_RATE => return None,
        PLAIN => bits,
        WITH_TREBLE | WITH_STEREO => PLAIN << 11 | bits & 0x07f8,
        _ => return None,
    };
    Some(core.to_be_bytes())
}
