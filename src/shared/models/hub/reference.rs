//! The ways in which people name a model on the hub, from `owner/repo` to a page's address.

use percent_encoding::percent_decode_str;

use crate::shared::models::select;

pub const MAIN: &str = "main";
const SITES: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

#[derive(Debug, Clone, PartialEq)]
pub struct Reference {
    /// `owner/repo`.
    pub repo: String,
    pub revision: String,
    pub quant: Option<String>,
}

impl Reference {
    pub fn parse(typed: &str) -> Option<Self> {
        let (text, query) = typed.split_once('?').unwrap_or((typed, ""));
        let text = text.split('#').next()?.trim_end_matches('/');
        let text = without_any(text, &["https://", "http://"]);
        let (text, quant) = select::split_quant(without_any(without_any(text, &SITES), &["hf://"]));
        let (owner, rest) = text.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let parts: Vec<_> = rest.get(1..).unwrap_or_default().split('/').collect();
        let (revision, path) = match &parts[..] {
            _ if rest.is_empty() => (MAIN.into(), &[][..]),
            ["refs", _, _] if rest.starts_with('@') => (parts.join("/"), &[][..]),
            [revision, path @ ..] if rest.starts_with('@') => (decode(revision), path),
            ["tree" | "blob" | "resolve", revision, path @ ..] => (decode(revision), path),
            path @ [.., file] if select::is_gguf(file) => (MAIN.into(), path),
            _ => return None,
        };
        let (quant, revision) = match quant.and_then(|quant| quant.split_once('@')) {
            Some((quant, revision)) => (Some(quant), revision.to_owned()),
            None => (quant, revision),
        };
        let shown = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
        let of_path = select::tag_of(&decode(shown.unwrap_or(&path.join("/"))));
        let quant = quant.filter(|&quant| quant != "latest").map(String::from).or(of_path);
        let is_sound = [owner, name].into_iter().chain(revision.split('/')).all(is_word);
        is_sound.then(|| Self { repo: format!("{owner}/{name}"), revision, quant })
    }

    /// As a record names it.
    pub fn source(&self) -> String {
        match &*self.revision {
            MAIN => self.repo.clone(),
            revision => format!("{}@{revision}", self.repo),
        }
    }
}

fn without_any<'a>(text: &'a str, prefixes: &[&str]) -> &'a str {
    let starts = |prefix: &&&str| {
        text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    &text[prefixes.iter().find(starts).map_or(0, |prefix| prefix.len())..]
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

/// Names and revisions become paths, so none may begin with a dot.
fn is_word(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_its_repository_revision_and_quant() {
        let cases = [
            ("o/r", "o/r -"),
            ("hf.co/o/r:Q4_K_M", "o/r Q4_K_M"),
            ("HF.co/o/r:latest", "o/r -"),
            ("o/r@v1.0:q8_0", "o/r@v1.0 q8_0"),
            ("o/r:q8_0@v1.0", "o/r@v1.0 q8_0"),
            ("o/r@refs/pr/3", "o/r@refs/pr/3 -"),
            ("https://huggingface.co/o/r/?local-app=ollama#top", "o/r -"),
            ("https://huggingface.co/o/r/tree/main", "o/r -"),
            ("https://huggingface.co/o/r/tree/refs%2Fpr%2F3/Q8_0", "o/r@refs/pr/3 q8_0"),
            ("https://huggingface.co/o/r/blob/main/config.json", "o/r -"),
            ("https://hf.co/o/r/resolve/dev/m-Q4_0.gguf?download=true", "o/r@dev m-q4_0"),
            ("huggingface.co/o/r?show_file_info=big%2Fm-F16-00001-of-00002.gguf", "o/r big-m-f16"),
            ("hf://o/r/m-Q4_0.gguf", "o/r m-q4_0"),
        ];
        for (typed, expected) in cases {
            let reference = Reference::parse(typed).expect(typed);
            let quant = reference.quant.as_deref().unwrap_or("-");
            assert_eq!(format!("{} {quant}", reference.source()), expected);
        }
        for typed in ["r", "o/r@..", "o/r@", "o/r/tree/..%2F..", "https://example.org/o/r", "o/r/x"]
        {
            assert_eq!(Reference::parse(typed), None, "{typed}");
        }
    }
}
