//! Recordings, and the forms that carry them. Those in data/speech are espeak-ng's voice, encoded by
//! ffmpeg, or by FDK for HE-AAC. The WebM has no lengths or index, as a browser's has none.

use super::{Server, Value};

pub const TRANSCRIPTIONS: &str = "/v1/audio/transcriptions";
pub const RATE: usize = 16_000;
/// What transformers makes of each `speech` file with whisper-base.
pub const SAID: &str = "Please call me tomorrow morning.";
pub const FILES: [&str; 8] = [
    "speech.wav",
    "speech.mp3",
    "speech.m4a",
    "speech.webm",
    "speech.ogg",
    "speech.flac",
    "surround.opus",
    "high-efficiency.m4a",
];

pub fn recording(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/data/speech/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The samples of `speech.wav`, and then silence up to so many seconds.
pub fn sentence(seconds: usize) -> Vec<i16> {
    let mut samples = Vec::from_iter(
        recording("speech.wav")[44..].as_chunks().0.iter().map(|&bytes| i16::from_le_bytes(bytes)),
    );
    samples.resize(seconds * RATE, 0);
    samples
}

pub fn wav(samples: &[i16], rate: usize, channels: usize) -> Vec<u8> {
    let data = (2 * samples.len()) as u32;
    let rate = rate as u32;
    let frame = 2 * channels as u32;
    let format = [16, 1 | (channels as u32) << 16, rate, rate * frame, frame | 16 << 16];
    let mut file = [&b"RIFF"[..], &(36 + data).to_le_bytes(), b"WAVEfmt "].concat();
    file.extend(format.iter().flat_map(|number| number.to_le_bytes()));
    file.extend([*b"data", data.to_le_bytes()].concat());
    file.extend(samples.iter().flat_map(|sample| sample.to_le_bytes()));
    file
}

/// `fields` are as in a query string.
pub fn form(file: &[u8], fields: &str) -> Vec<u8> {
    let part = |name: &str| {
        format!("--cut-here\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n")
    };
    let fields = fields.split('&').filter_map(|field| field.split_once('='));
    let head: String = fields.map(|(name, value)| format!("{}{value}\r\n", part(name))).collect();
    [(head + &part("file")).as_bytes(), file, b"\r\n--cut-here--\r\n"].concat()
}

impl Server {
    pub fn send_form(&self, path: &str, form: &[u8]) -> (u16, String) {
        let mut response = self.send_as(path, "multipart/form-data; boundary=cut-here", form);
        (
            response.status().as_u16(),
            response.body_mut().with_config().limit(u64::MAX).read_to_string().unwrap(),
        )
    }

    #[track_caller]
    pub fn transcribe_as_text(&self, file: &[u8], fields: &str) -> String {
        let (status, answer) = self.send_form(TRANSCRIPTIONS, &form(file, fields));
        assert_eq!(status, 200, "{answer}");
        answer
    }

    #[track_caller]
    pub fn transcribe(&self, file: &[u8], fields: &str) -> Value {
        serde_json::from_str(&self.transcribe_as_text(file, fields)).unwrap()
    }

    /// The usage of the latest request that ended.
    pub fn latest_usage(&self) -> Value {
        self.get("/activity")["requests"][0]["usage"].clone()
    }
}
