//! Shows on a terminal that something is going on, and for how long.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use tracing::level_filters::LevelFilter;

/// It is on stderr until it is dropped. Print nothing meanwhile.
pub(crate) struct Spinner(ProgressBar);

impl Spinner {
    /// `None` unless stderr is a terminal with no log and no line that is being edited.
    pub(crate) fn start(doing: &'static str) -> Option<Self> {
        let is_free =
            LevelFilter::current() == LevelFilter::OFF && !crate::chat::above_prompt::is_on();
        (io::stderr().is_terminal() && is_free).then(|| {
            let style = ProgressStyle::with_template("{spinner} {msg} {elapsed:.dim}")
                .unwrap_or(ProgressStyle::default_spinner());
            let bar = ProgressBar::new_spinner().with_style(style).with_message(doing);
            bar.enable_steady_tick(Duration::from_millis(100));
            Self(bar)
        })
    }

    /// Shows one if `work` is not over at once.
    pub(crate) async fn during<T>(doing: &'static str, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(done) = tokio::time::timeout(Duration::from_millis(200), &mut work).await {
            return done;
        }
        let _spinner = Self::start(doing);
        work.await
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
