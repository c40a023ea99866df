//! Changes to a template's source that change nothing in what it writes.
//!
//! Jinja long had no `break`, so templates search with a flag and let the loop run on. Those of
//! Gemma 4 and gpt-oss do that for each message, which would take a second for a long chat.

/// A `{% statement %}`, with the text up to the next one.
struct Tag<'a> {
    /// All but the opening delimiter.
    source: &'a str,
    words: Vec<&'a str>,
    /// Nothing is written between it and the next.
    is_adjacent: bool,
}

pub fn prepared(source: &str) -> String {
    // Jinja takes any line ending for `\n`.
    let source = source.replace("\r\n", "\n");
    let parts: Vec<_> = source.split("{%").collect();
    let tags: Vec<_> = (1..parts.len()).map(|at| Tag::new(parts[at], parts.get(at + 1))).collect();
    let mut additions = vec![""; tags.len()];
    for at in 0..tags.len() {
        if let Some((before, addition)) = early_end(&tags[at..]) {
            additions[at + before] = addition;
        }
    }
    let mut prepared = parts[0].to_owned();
    for (tag, addition) in tags.iter().zip(additions) {
        prepared.extend([addition, "{%"]);
        // transformers has this tag to mark text for training.
        prepared += &match tag.words[..] {
            [name @ "generation"] => tag.source.replacen(name, "if true", 1),
            [name @ "endgeneration"] => tag.source.replacen(name, "endif", 1),
            // minijinja's slices are lazy, and so slow to index.
            ["set", _, "=", slice @ "messages[1:]"] => {
                tag.source.replacen(slice, "messages[1:] | list", 1)
            }
            _ => tag.source.into(),
        };
    }
    prepared
}

/// If the tags begin with a loop that does nothing once a flag is set: before which of them to end
/// it, and with what. Such a loop is one `if`.
fn early_end(tags: &[Tag]) -> Option<(usize, &'static str)> {
    let [each, test, body @ ..] = tags else { return None };
    let (["for", item, "in", ..], ["if", condition @ ..]) = (&each.words[..], &test.words[..])
    else {
        return None;
    };
    let (end, has_branches) = end_of_if(body)?;
    let is_all =
        each.is_adjacent && body[end].is_adjacent && body.get(end + 1)?.words == ["endfor"];
    let strips = |at: usize| body[at].source.starts_with('-');
    let owner = |flag: &str| {
        let is_name = |part: &str| part.chars().all(|c| c.is_alphanumeric() || c == '_');
        let (owner, field) = flag.split_once('.')?;
        (is_name(owner) && is_name(field) && !["loop", item].contains(&owner))
            .then(|| owner.to_owned())
    };
    match (condition, &body[0].words[..]) {
        _ if !is_all || !strips(end) => None,
        (["not", flag], _) if !has_branches => {
            owner(flag).map(|_| (2 + end, "{%- else %}{% break %}"))
        }
        ([flag], ["elif", ..]) if test.is_adjacent && strips(0) => {
            owner(flag).map(|_| (2, "{%- break %}"))
        }
        (_, ["set", flag, "=", "true"]) if end == 1 && test.is_adjacent && body[0].is_adjacent => {
            owner(flag).map(|_| (3, "{%- break %}"))
        }
        _ => None,
    }
}

/// The place of the `endif` for an `if` that has just begun, and whether it has an `elif` or `else`.
fn end_of_if(tags: &[Tag]) -> Option<(usize, bool)> {
    let mut depth = 0;
    let mut has_branches = false;
    for (at, tag) in tags.iter().enumerate() {
        match tag.words.first()?.split('(').next()? {
            "if" | "for" => depth += 1,
            "endif" if depth == 0 => return Some((at, has_branches)),
            "endif" | "endfor" => depth -= 1,
            "elif" | "else" => has_branches |= depth == 0,
            _ => {}
        }
    }
    None
}

impl<'a> Tag<'a> {
    fn new(source: &'a str, next: Option<&&str>) -> Self {
        let (inside, text) = source.split_once("%}").unwrap_or_default();
        let is_stripped = inside.ends_with('-') || next.is_some_and(|next| next.starts_with('-'));
        Self {
            source,
            words: inside.trim_matches(['-', '+']).split_whitespace().collect(),
            is_adjacent: text.is_empty() || (is_stripped && text.trim().is_empty()),
        }
    }
}

#[cfg(test)]
mod tests {
    use minijinja::{Environment, context};

    use super::*;

    #[test]
    fn a_search_ends_with_what_it_finds_and_any_other_loop_runs_on() {
        let mut environment = Environment::new();
        environment.set_fuel(Some(1_000_000));
        let found = "{%- set ns.found = true %}";
        for (body, is_search) in [
            (
                format!(
                    "{{%- if not ns.found %}}{{{{ i }}}}{{% if i > 2 %}}{found}{{% endif %}}\n{{%- endif %}}"
                ),
                true,
            ),
            (
                format!(
                    "{{%- if ns.found %}} {{%- elif i > 2 %}}{found}{{% else %}}{{{{ i }}}}{{%- endif %}}"
                ),
                true,
            ),
            (format!("{{%- if i > 2 %}}\n{found}\n{{%- endif %}}"), true),
            (
                format!("{{%- if not ns.found %}}{found}{{% else %}}{{{{ i }}}}{{%- endif %}}"),
                false,
            ),
            (format!("{{%- if not ns.found %}}{found}{{%- endif %}}."), false),
            (format!("{{%- if ns.found %}}.{{%- elif i > 2 %}}{found}{{%- endif %}}"), false),
            (format!("{{%- if i > 2 %}}{found}.{{%- endif %}}"), false),
            ("{%- if not loop.first %}{{ i }}{%- endif %}".into(), false),
        ] {
            let source = format!(
                "{{% set ns = namespace(found=false) %}}{{% for i in range(999) %}}{body}{{%- endfor %}}{{{{ ns.found }}}}"
            );
            let [(given, whole), (text, fuel)] = [&source, &prepared(&source)].map(|source| {
                let template = environment.template_from_str(source).unwrap();
                let rendered = template.render_captured(context! {}).unwrap();
                (rendered.output().to_owned(), rendered.state().fuel_levels().unwrap().0)
            });
            assert_eq!((text, fuel < whole / 10), (given, is_search), "{body}");
        }
    }
}
