//! `/sweep`: one context sweep at a time, which a client starts, watches and may stop.

use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail, ensure};
use axum::Json;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;
use tokio::sync::Notify;

use super::app::{App, Shared};
use super::body::Body;
use super::sweeps::{State, Sweep, Sweeps};
use crate::bench::sweep::ordered::{Order, Report};
use crate::server::pool::{self, Hold, Served};
use crate::shared::protocol::{Error, ErrorKind};

pub async fn show(app: Shared) -> Json<Value> {
    Json(json!(*app.sweeps.latest()))
}

pub async fn start(app: Shared, mut body: Body) -> Result<Json<Value>, Error> {
    let model = app.pool.find(body.take::<String>("model")?.as_deref())?;
    let depth = body.bounded("depth", 1..=1 << 24)?.unwrap_or(16_384) as usize;
    let gen_tokens = body.bounded("gen_tokens", 1..=4096)?.unwrap_or(64) as usize;
    if !model.header().await.generates {
        return Err(Error::invalid("model", "generates no text, so there is no decoding to sweep"));
    }
    let mut sweep = app.sweeps.latest();
    if sweep.state == State::Running {
        return Err(Error::new(ErrorKind::Conflict, "a sweep is running; wait for it, or stop it"));
    }
    *sweep = Sweep {
        state: State::Running,
        model: Some(model.settings.name.clone()),
        ..Sweep::default()
    };
    let order = Order { settings: model.settings.clone(), depth, gen_tokens };
    tokio::spawn(conduct(Arc::clone(&app), Arc::clone(&model), order, Arc::clone(&sweep.stop)));
    Ok(Json(json!(*sweep)))
}

pub async fn stop(app: Shared) -> Json<Value> {
    app.sweeps.latest().stop.notify_one();
    show(app).await
}

async fn conduct(app: Arc<App>, model: Arc<Served>, order: Order, stop: Arc<Notify>) {
    let outcome = measure(&app.sweeps, &model, &order, &stop).await;
    let mut sweep = app.sweeps.latest();
    (sweep.state, sweep.error) = match outcome {
        Ok(state) => (state, None),
        Err(error) => (State::Failed, Some(format!("{error:#}"))),
    };
}

/// The sweep loads the model itself, so the server's copy makes way, and requests for it wait.
async fn measure(sweeps: &Sweeps, model: &Served, order: &Order, stop: &Notify) -> Result<State> {
    let _unloaded = tokio::select! {
        guard = model.keep_unloaded(Hold::Sweep, "for a sweep") => guard,
        () = stop.notified() => return Ok(State::Stopped),
    };
    let mut command = pool::own_program("sweep")?;
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
    let outcome = tokio::select! {
        outcome = follow(sweeps, &mut child, order) => outcome.map(|()| State::Finished),
        () = stop.notified() => Ok(State::Stopped),
    };
    // Its memory must be free before the model is loaded again.
    child.kill().await.ok();
    outcome
}

async fn follow(sweeps: &Sweeps, child: &mut Child, order: &Order) -> Result<()> {
    let (mut input, output) =
        child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
    input.write_all((serde_json::to_string(order)? + "\n").as_bytes()).await?;
    let mut lines = BufReader::new(output).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line) {
            Ok(Report::Frontiers(frontiers)) => sweeps.latest().frontiers = frontiers,
            Ok(Report::Row(row)) => sweeps.latest().rows.push(row),
            Ok(Report::Failure(reason)) => bail!(reason),
            // Drivers print what they like.
            Err(_) => eprintln!("{line}"),
        }
    }
    let exit = child.wait().await?;
    ensure!(exit.success(), "the sweep ended with {exit}; the server's log may say why");
    Ok(())
}
