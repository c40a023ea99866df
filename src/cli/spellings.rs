//! llama-server's command line in our words, so that a line from a model card works.

use std::ffi::OsString;

const COMMANDS: [&str; 5] = ["serve", "plan", "run", "tune", "launch"];

/// Our flag, and theirs.
const RENAMED: [(&str, &str); 23] = [
    ("--model", "-m -hf -hfr --hf-repo"),
    ("--hf-file", "-hff"),
    ("--draft", "-md --model-draft --spec-draft-model -hfd -hfrd --hf-repo-draft --spec-draft-hf"),
    ("--alias", "-a"),
    ("--mmproj", "-mm"),
    ("--ctx-size", "-c"),
    ("--threads", "-t"),
    ("--gpu-layers", "-ngl"),
    ("--n-cpu-moe", "-ncmoe"),
    ("--n-cpu-moe=999", "-cmoe --cpu-moe"),
    ("--override-tensor", "-ot"),
    ("--tensor-split", "-ts"),
    ("--flash-attn", "-fa"),
    ("--cache-type-k", "-ctk"),
    ("--cache-type-v", "-ctv"),
    ("--parallel", "-np"),
    ("--batch-size", "-b"),
    ("--ubatch-size", "-ub"),
    ("--max-tokens", "-n --predict --n-predict"),
    ("--seed", "-s"),
    ("--stop", "-r --reverse-prompt"),
    ("--reasoning", "-rea"),
    ("--chat-template", "--chat-template-file"),
];

/// Why, the flags that stand alone, and those that take a value.
type Flags = (&'static str, &'static str, &'static str);

/// They ask for what is so anyway.
const NOT_NEEDED: [Flags; 8] = [
    ("the model's Jinja template is always used", "--jinja", ""),
    ("a full context is always an error", "--no-context-shift", ""),
    (
        "requests always share one batch and one KV, which is kept packed",
        "-cb --cont-batching -kvu --kv-unified",
        "-dt --defrag-thold",
    ),
    ("prompts are always cached, on disk", "--cache-prompt", ""),
    (
        "that route is on by default",
        "--metrics --props --slots --webui --ui --embedding --embeddings --rerank --reranking",
        "",
    ),
    ("speculation is on by default", "--spec-default", ""),
    ("the trained context is read from the model's file", "", "--yarn-orig-ctx"),
    ("that is the default", "--warmup --perf --mmap --log-timestamps --log-prefix", ""),
];

/// They ask for something else than what happens. A server still starts with them.
const NOT_DONE: [Flags; 13] = [
    ("a full context is an error, and is never shifted", "--context-shift", "--keep"),
    ("requests always share one KV", "-no-kvu --no-kv-unified", ""),
    (
        "only a prompt's beginning is reused, and text that has moved is computed again",
        "",
        "--cache-reuse",
    ),
    (
        "the prompt cache manages itself; see --cache-dir and --cache-size",
        "--swa-full",
        "-cram --cache-ram --slot-save-path -ctxcp --ctx-checkpoints --swa-checkpoints -sps --slot-prompt-similarity",
    ),
    ("reasoning always comes in a field of its own", "", "--reasoning-format"),
    (
        "layers are placed to fit; see `longwick plan`",
        "",
        "-sm --split-mode -mg --main-gpu -fit --fit -fitt --fit-target -fitc --fit-ctx -ngld --gpu-layers-draft --n-gpu-layers-draft",
    ),
    (
        "drafts are as long as pays; see --speculate and --draft-length",
        "",
        "--draft-max --draft-n --draft-min --draft-n-min --draft-p-min --spec-draft-n-max --spec-draft-n-min --spec-draft-p-min --spec-type",
    ),
    (
        "threads follow the machine's load; see --threads",
        "",
        "-tb --threads-batch --threads-http --prio --poll --numa",
    ),
    ("samplers are chosen by their names; see --samplers", "", "--sampler-seq --sampling-seq"),
    ("a model always takes a first step as it loads", "--no-warmup", ""),
    ("timings are always kept", "--no-perf", ""),
    (
        "LONGWICK_LOG sets how much is logged, and NO_COLOR how",
        "-v --verbose --log-disable",
        "-lv --verbosity --log-verbosity --log-colors",
    ),
    ("see --client-timeout", "", "-to --timeout"),
];

/// With these values a flag leaves the choice to the server.
const AUTOMATIC: [(&str, &[&str]); 3] =
    [("--ctx-size", &["0"]), ("--parallel", &["-1"]), ("--threads", &["-1", "0"])];

/// Our KV types from the most precise, each with those of theirs that it stands for.
const KV_TYPES: [(&str, &str); 3] =
    [("f16", "f32 f16 bf16"), ("q8_0", "q8_0 q5_1 q5_0"), ("q4_0", "q4_1 q4_0 iq4_nl")];

/// The arguments, and a line about each that did not carry over as it was.
pub fn translate(arguments: Vec<OsString>) -> (Vec<OsString>, Vec<String>) {
    let Some(command) = command_of(&arguments).filter(|command| COMMANDS.contains(command)) else {
        return (arguments, Vec::new());
    };
    let mut ours = Vec::new();
    let mut notes = Vec::new();
    let mut kv_types = Vec::new();
    let is_serve = command == "serve";
    let mut rest = arguments.into_iter().peekable();
    while let Some(word) = rest.next_if(|word| word != "--") {
        let typed = word.to_str().unwrap_or_default();
        let (typed, attached) =
            typed.split_once('=').map_or((typed, None), |(flag, value)| (flag, Some(value)));
        let typed = &if typed.starts_with("--") { typed.replace('_', "-") } else { typed.into() };
        let renamed =
            RENAMED.iter().find(|(_, theirs)| is_among(typed, theirs)).map(|(flag, _)| *flag);
        let flag = renamed.unwrap_or(typed.as_str());
        let automatic = AUTOMATIC
            .iter()
            .find(|(known, _)| *known == flag)
            .map_or(&[][..], |(_, values)| values);
        let is_automatic = |value: &str| automatic.contains(&value);

        let find = |table: &[Flags]| {
            table
                .iter()
                .copied()
                .find(|(_, lone, valued)| is_among(typed, lone) || is_among(typed, valued))
        };
        let idle = find(&NOT_NEEDED).map(|flags| ("is not needed here", flags));
        if let Some((verdict, (why, _, valued))) =
            idle.or(find(&NOT_DONE).map(|flags| ("has no effect here", flags)))
        {
            rest.next_if(|_| attached.is_none() && is_among(typed, valued));
            notes.push(format!("{typed} {verdict}: {why}"));
        } else if !is_serve && is_among(typed, "--no-ui --no-webui --no-slots") {
            notes.push(format!("{typed} is not needed here: only `serve` has such routes"));
        } else if ["--cache-type-k", "--cache-type-v"].contains(&flag) {
            let value = attached.map(OsString::from).or_else(|| rest.next()).unwrap_or_default();
            kv_types.push(value.to_string_lossy().to_lowercase());
        } else if attached.map_or_else(
            || rest.next_if(|value| is_automatic(&value.to_string_lossy())).is_some(),
            is_automatic,
        ) {
            notes.push(format!("{typed} is left to the server, as it is by default"));
        } else {
            let spelled = attached.map_or(flag.into(), |value| format!("{flag}={value}"));
            match flag {
                // Only `serve` has such a flag; for the others the model is an argument.
                "--model" if !is_serve => ours.extend(attached.map(OsString::from)),
                _ if flag.starts_with('-') => ours.push(spelled.into()),
                _ => ours.push(word.clone()),
            }
        }
    }
    if let Some(kv_type) = common_kv_type(&kv_types) {
        ours.push(format!("--kv-type={kv_type}").into());
        if kv_types != [kv_type; 2] {
            notes.push(format!(
                "keys and values share one type here, of f16, q8_0 and q4_0, so both are {kv_type}"
            ));
        }
    }
    ours.extend(rest);
    (ours, notes)
}

/// The flags of any command may stand before it.
fn command_of(arguments: &[OsString]) -> Option<&str> {
    let is_command = |pair: &&[OsString]| {
        pair[0] != "--log-file" && !pair[1].as_encoded_bytes().starts_with(b"-")
    };
    arguments.windows(2).find(is_command)?[1].to_str()
}

/// The most precise. One that is unknown is passed on, to be refused.
fn common_kv_type(theirs: &[String]) -> Option<&str> {
    let rank = |name: &String| KV_TYPES.iter().position(|(_, names)| is_among(name, names));
    let finest = theirs.iter().min_by_key(|name| rank(name))?;
    Some(rank(finest).map_or(finest, |at| KV_TYPES[at].0))
}

fn is_among(word: &str, words: &str) -> bool {
    words.split_whitespace().any(|known| known == word)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(line: &str) -> (String, usize) {
        let (words, notes) =
            translate(format!("longwick {line}").split(' ').map(OsString::from).collect());
        (words[1..].join(" ".as_ref()).into_string().unwrap(), notes.len())
    }

    #[test]
    fn each_flag_is_renamed_or_noted_and_its_value_goes_with_it() {
        let cases = [
            (
                "serve -m a -ot x=CPU -ts=3,1 -cmoe",
                "serve --model a --override-tensor x=CPU --tensor-split=3,1 --n-cpu-moe=999",
                0,
            ),
            ("serve --jinja a --cache-reuse 256 --prio=2 -c 0 -t -1 b", "serve a b", 5),
            ("serve -ctk q8_0 -ctv Q8_0 -c 10", "serve --ctx-size 10 --kv-type=q8_0", 0),
            ("serve -ctk q4_0 --cache-type-v=q5_1", "serve --kv-type=q8_0", 1),
            ("serve -ctk q8_0 -ctv q9", "serve --kv-type=q9", 1),
            ("launch codex -- -m other --jinja", "launch codex -- -m other --jinja", 0),
            ("plan -m a_b --ctx_size=9", "plan a_b --ctx-size=9", 0),
            ("rm -m", "rm -m", 0),
            ("--log-file rm serve -c 9", "--log-file rm serve --ctx-size 9", 0),
        ];
        for (theirs, ours, notes) in cases {
            assert_eq!(translated(theirs), (ours.into(), notes));
        }
    }
}
