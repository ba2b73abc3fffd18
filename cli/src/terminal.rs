//! Talking to whoever runs the program.

use std::fmt::Display;
use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::fmt::format::{FormatFields, debug_fn};

use crate::exit::Failure;

/// `text` with every control character but tab and newline spelled out, so that none can act on a
/// terminal.
pub fn neutralize(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() && c != '\t' && c != '\n' {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Prints a line of a report. Unlike `println!`, it does not panic when the reader has gone.
pub fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{}", neutralize(&line.to_string()));
}

/// [`say`], on standard error.
pub fn remark(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{}", neutralize(&line.to_string()));
}

/// The fields of a log line, [neutralized](neutralize): a server's error may quote a message.
pub fn log_fields() -> impl for<'w> FormatFields<'w> {
    let fields = debug_fn(|writer, field, value| {
        let value = neutralize(&format!("{value:?}"));
        match field.name() {
            "message" => write!(writer, "{value}"),
            name => write!(writer, "{name}={value}"),
        }
    });
    fields.delimited(" ")
}

/// Shows on a terminal that work goes on, until it is dropped.
pub fn spinner(message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg} ({elapsed})");
    let spinner = ProgressBar::new_spinner()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(std::time::Duration::from_millis(200));
    spinner
}

/// Takes over SIGINT and SIGTERM from now on. The future is ready once either has come.
pub fn interruption() -> Result<impl Future<Output = ()>, Failure> {
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Failure::failed)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(Failure::failed)?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
