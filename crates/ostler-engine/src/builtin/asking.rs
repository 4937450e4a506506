//! Carries an agent's requests out of its sandbox, and a person's answers back in.

use std::path::Path;
use std::time::Duration;

use ostler_sandbox::{read_untrusted, write_within};
use tokio::time::{sleep, timeout};

use super::Office;
use crate::attention::{Answer, AskFile, DELIVERY_WAIT};
use crate::driver::{Notice, Query};

const LOOK_EVERY: Duration = Duration::from_millis(200);

/// Goes on for as long as it is polled.
pub(super) async fn serve_asks(office: &Office, folder: &Path) -> std::convert::Infallible {
    let request = folder.join(AskFile::REQUEST);
    loop {
        sleep(LOOK_EVERY).await;
        let Some(asked) = read_untrusted(&request, 1 << 20).ok().and_then(|text| serde_json::from_str(&text).ok())
        else {
            continue;
        };
        let (id, answer): (String, Option<Answer>) = office.ask(Query::Ask(asked)).await.unwrap_or_default();
        let _ = std::fs::remove_file(&request);
        let _ = write_within(
            folder,
            AskFile::ANSWER.as_ref(),
            &mut serde_json::json!(answer).to_string().as_bytes(),
            0o644,
        );
        let taken = async {
            while folder.join(AskFile::ANSWER).symlink_metadata().is_ok() {
                sleep(LOOK_EVERY / 20).await;
            }
        };
        // An agent may take its answer and end at once.
        let _receipt = Receipt(office, id, folder);
        let _ = timeout(DELIVERY_WAIT, taken).await;
    }
}

/// Says whether the answer has been taken from its folder.
struct Receipt<'a>(&'a Office, String, &'a Path);

impl Drop for Receipt<'_> {
    fn drop(&mut self) {
        let is_taken = std::fs::remove_file(self.2.join(AskFile::ANSWER)).is_err();
        self.0.tell(Notice::Answered { id: self.1.clone(), is_taken });
    }
}
