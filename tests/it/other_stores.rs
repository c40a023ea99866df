//! Models in Ollama's store and in LM Studio's.

use sha2::{Digest, Sha256};

use crate::support::*;

/// As `ollama create` lays it out.
fn create(home: &Home, path: &str, layers: &[(&str, &[u8])]) {
    let layer = |(kind, content): &(&str, &[u8])| {
        let hash = hex::encode(Sha256::digest(content));
        home.write(&format!("ollama/blobs/sha256-{hash}"), content);
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hash}")})
    };
    let manifest =
        json!({"schemaVersion": 2, "layers": layers.iter().map(layer).collect::<Value>()});
    home.write(&format!("ollama/manifests/registry.ollama.ai/{path}"), manifest.to_string());
}

#[test]
fn an_ollama_model_runs_in_place_with_its_system_prompt_and_parameters() {
    let home = Home::new();
    let weights = Tiny::reciting("Yo ho ho.").bytes();
    let parameters =
        br#"{"num_ctx": 768, "stop": [" ho."], "temperature": 0, "num_gpu": 3, "num_predict": -1}"#;
    create(
        &home,
        "library/pirate/latest",
        &[("model", &weights), ("system", b"Arr."), ("params", parameters)],
    );
    assert_eq!(home.run("run Pirate hi --threads 1"), "Yo ho\n");
    assert!(!home.path("models").exists());
    assert_has(&home.fail("rm pirate"), "belongs to Ollama");
    assert_has(&home.fail("run pirat hi"), "did you mean pirate:latest");

    let server = Server::start(&home, "");
    assert_has(&server.refusal("/api/copy", &json!({}), 403).to_string(), "models.toml");
    create(&home, "someone/plain/7b", &[("model", &weights)]);
    assert_has(
        &server.post("/apply-template", &with(ask("a"), json!({"model": "pirate"}))).to_string(),
        "Arr.",
    );
    assert_eq!(
        content(&server.post(CHAT, &with(ask("a"), json!({"model": "someone/plain:7b"})))),
        "Yo ho ho."
    );

    home.write("models.toml", "[[model]]\nname = \"mine\"\nfrom = \"pirate\"\nctx_size = 512\n");
    create(&home, "library/mine/2b", &[("model", &weights)]);
    assert_eq!(home.json("show mine:2b")["system"], Value::Null);
    let [theirs, mine] = ["pirate", "mine"].map(|name| home.json(&format!("show {name}")));
    assert_eq!(
        (&theirs["ctx_size"], &mine["ctx_size"], &mine["system"]),
        (&json!(768), &json!(512), &json!("Arr."))
    );
}

#[test]
fn what_only_ollama_can_run_is_said_with_the_way_out() {
    let home = Home::new();
    let unknown = Tiny { architecture: "gptoss", ..Tiny::of(Family::Plain) }.bytes();
    create(&home, "library/own/latest", &[("model", &unknown)]);
    create(&home, "library/far/cloud", &[]);
    for name in ["own", "far:cloud"] {
        let error = home.fail(&format!("run {name} hi"));
        assert!(error.contains("only Ollama can") && error.contains("longwick pull"), "{error}");
    }

    let mut untemplated = Tiny::reciting("Hello.").bytes();
    let key = untemplated.windows(13).position(|bytes| bytes == b"chat_template").unwrap();
    untemplated[key] = b'w';
    create(&home, "library/bare/latest", &[("model", &untemplated)]);
    let log = Server::start(&home, "bare").stop();
    assert_has(&log, "no Jinja chat template");
    assert_has(&log, "Ollama keeps its own apart");
}

#[test]
fn an_lm_studio_model_answers_to_the_names_that_it_has_there() {
    let home = Home::new();
    for (file, text) in
        [("Tiny-1B-Q4_K_M", "Four."), ("Tiny-1B-Q8_0", "Eight."), ("mmproj-Tiny-F16", "No.")]
    {
        home.write(
            &format!(".lmstudio/models/maker/Tiny-1B-GGUF/{file}.gguf"),
            Tiny::reciting(text).bytes(),
        );
    }
    let listed = home.json("list");
    let theirs: Vec<_> = items(&listed)
        .iter()
        .filter(|model| model["source"] == "LM Studio")
        .map(|model| &model["name"])
        .collect();
    assert_eq!(theirs, ["maker/Tiny-1B-GGUF:q4_k_m", "maker/Tiny-1B-GGUF:q8_0"]);
    let names = [
        "tiny-1b",
        "maker/Tiny-1B-GGUF",
        "tiny-1b@q8_0",
        "hf.co/maker/Tiny-1B-GGUF:Q8_0",
        "maker/Tiny-1B-GGUF/Tiny-1B-Q8_0.gguf",
    ];
    let answers = names.map(|name| home.run(&format!("run {name} hi --threads 1")));
    assert_eq!(answers.concat(), "Four.\nFour.\nEight.\nEight.\nEight.\n");
}

#[test]
fn a_file_in_ollamas_own_layout_is_marked_with_the_repository_to_pull() {
    let home = Home::new();
    let seeing =
        Tiny { extra: vec![("gemma3.vision.block_count", 27)], ..Tiny::of(Family::Window) };
    let renamed = Tiny { architecture: "gptoss", ..Tiny::of(Family::Plain) };
    create(&home, "library/gemma3/12b-it-qat", &[("model", &seeing.bytes())]);
    create(&home, "library/gpt-oss/latest", &[("model", &renamed.bytes())]);
    create(&home, "library/gemma3/1b", &[("model", &Tiny::of(Family::Window).bytes())]);
    let listed = home.json("list");
    let row = |name: &str| items(&listed).iter().find(|model| model["name"] == name).unwrap();
    assert_eq!(row("gemma3:1b")["status"], "installed");
    for (name, repository) in [
        ("gemma3:12b-it-qat", "ggml-org/gemma-3-12b-it-GGUF"),
        ("gpt-oss:latest", "ggml-org/gpt-oss-20b-GGUF"),
    ] {
        assert_eq!(row(name)["status"], "unusable");
        assert_has(row(name)["about"].as_str().unwrap(), &format!("`longwick pull {repository}`"));
    }
    assert_eq!(items(&Server::start(&home, "").get("/api/tags")["models"]).len(), 1);
}
