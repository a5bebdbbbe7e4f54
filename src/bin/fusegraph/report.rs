//! What the library says through `tracing`: as a log if `FUSEGRAPH_LOG` asks for one, and otherwise as
//! its warnings and a line of progress on a terminal.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, registry};

use crate::{Result, printable};

pub const LOG: &str = "FUSEGRAPH_LOG";
const REDRAW: Duration = Duration::from_millis(100);

pub fn start() -> Result<()> {
    if let Some(filter) = std::env::var_os(LOG).filter(|filter| !filter.is_empty()) {
        let filter: Targets = filter.to_string_lossy().parse().map_err(|why| format!("{LOG}: {why}"))?;
        let log =
            tracing_subscriber::fmt::layer().with_span_events(FmtSpan::CLOSE).log_internal_errors(false);
        registry().with(log.with_writer(|| LogWriter)).with(filter).try_init()?;
    } else {
        let progress = io::stderr().is_terminal().then(Progress::default);
        let level = if progress.is_some() { Level::INFO } else { Level::WARN };
        registry()
            .with(Warnings)
            .with(progress)
            .with(Targets::new().with_target("fusegraph", level))
            .try_init()?;
    }
    Ok(())
}

/// Standard error, with control characters escaped. The log writes a whole event at a time.
struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(printable(String::from_utf8_lossy(event)).as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

struct Warnings;

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() <= Level::WARN {
            event.record(&mut |_: &Field, news: &dyn fmt::Debug| {
                crate::log(format_args!("warning: {news:?}"))
            });
        }
    }
}

/// Shows the name of the outermost span, which is a stage of a compilation, and the latest event in it.
/// The line is wiped when the stage ends.
#[derive(Default)]
struct Progress(Mutex<Option<(Id, ProgressBar)>>);

impl<S: Subscriber> Layer<S> for Progress {
    fn on_new_span(&self, span: &Attributes<'_>, id: &Id, _: Context<'_, S>) {
        let Ok(mut shown) = self.0.lock() else { return };
        shown.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{spinner} {prefix}{msg} ({elapsed})");
            let line = ProgressBar::new_spinner().with_style(style.expect("the template is valid"));
            line.set_prefix(span.metadata().name());
            line.enable_steady_tick(REDRAW);
            (id.clone(), line)
        });
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if let Ok(Some((_, line))) = self.0.lock().as_deref() {
            event.record(&mut |_: &Field, news: &dyn fmt::Debug| {
                line.set_message(printable(format_args!(": {news:?}")))
            });
        }
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        let ended = self.0.lock().ok().and_then(|mut shown| shown.take_if(|(outermost, _)| *outermost == id));
        ended.inspect(|(_, line)| line.finish_and_clear());
    }
}
