//! SIGTERM and Ctrl-C, which both mean "save and stop".

use std::io;

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};

/// One thread is plenty for HTTP, and leaves the cores to the model.
pub fn runtime() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// Takes over both signals at once; the future ends with the first of them.
pub fn termination() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// For a process that has no runtime of its own.
pub fn on_termination(act: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let runtime = runtime()?;
    let signalled = {
        let _inside = runtime.enter();
        termination()?
    };
    std::thread::spawn(move || {
        runtime.block_on(signalled);
        act();
    });
    Ok(())
}
