//! Finds the form in which a template wants its messages, by trying each.

use super::Sample;
use super::Turn::{self, Answer, Call, User};
use super::reply::REASONING;
use crate::worker::chat::template::{Ending, Fields, Input, Reasoning, Template};

pub fn fit(template: &mut Template) {
    let source = &template.source;
    template.fields.has_results_in_calls =
        source.contains("tool_responses") && !source.contains("tool_call_id");

    let shows_all = |template: &Template, turns: &[Turn]| {
        let samples = [Sample::of(turns), Sample::of(turns).without_tools()];
        samples.iter().any(|sample| sample.places(template, turns.len()).is_some())
    };
    try_each(template, [|fields| fields.has_parts = true], |it| shows_all(it, &[User]));
    let chat = [User, Answer, User];
    try_each(template, [|fields| fields.needs_reasoning = true], |it| shows_all(it, &chat));

    let ways: [fn(&mut Fields); 3] = [
        |fields| fields.reasoning = Reasoning::Field("thinking"),
        |fields| fields.reasoning = Reasoning::Field("reasoning"),
        |fields| fields.reasoning = Reasoning::Part,
    ];
    try_each(template, ways, |template| {
        [Answer, Call].into_iter().any(|turn| {
            let sample =
                Sample::of(&[User, turn]).changed(|all| all[1].reasoning = Some(REASONING.into()));
            let text = last_turn(template, &sample);
            text.contains(REASONING)
                && text.contains(&Sample::text(1))
                && !["'thinking'", "\"thinking\""].iter().any(|dumped| text.contains(dumped))
        })
    });

    // A template that wants text fails on an object, or prints it as Python does.
    try_each(template, [|fields| fields.has_arguments_as_text = true], |template| {
        let text = last_turn(template, &Sample::of(&[User, Call]));
        text.contains(&Sample::text(1)) && !text.contains(&format!("{{'{}'", Sample::ARGUMENT))
    });
}

/// Makes the first change with which it `works`, unless it does so already.
fn try_each<const N: usize>(
    template: &mut Template,
    changes: [fn(&mut Fields); N],
    works: impl Fn(&Template) -> bool,
) {
    let usual = template.fields;
    for change in changes {
        if works(template) {
            return;
        }
        template.fields = usual;
        change(&mut template.fields);
    }
    if !works(template) {
        template.fields = usual;
    }
}

fn last_turn(template: &Template, sample: &Sample) -> String {
    template.render(&Input { ending: Ending::Nothing, ..sample.input() }).unwrap_or_default()
}
