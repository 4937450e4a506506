//! Gitea, and Forgejo.

use std::time::Duration;

use async_trait::async_trait;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{Api, Error, Forge, Remark, Result, remark};

/// It refuses a merge for a moment after each push to either branch.
const MERGE_TRIES_MAX: u32 = 40;

pub(crate) struct Gitea(pub Api);

#[async_trait]
impl Forge for Gitea {
    fn api(&self) -> &Api {
        &self.0
    }

    fn is_sure_of_conflicts(&self) -> bool {
        false
    }

    async fn find_pull(&self, branch: &str) -> Result<Option<u64>> {
        let pulls = self.0.list("pulls?state=open&limit=50", None).await?;
        let is_ours =
            |pull: &&Value| pull["head"]["ref"] == branch && pull["head"]["repo_id"] == pull["base"]["repo_id"];
        Ok(pulls.iter().find(is_ours).and_then(|pull| pull["number"].as_u64()))
    }

    async fn merge(&self, number: u64, head: &str, method: &str, message: &str) -> Result<()> {
        let (request, mut tries) = (json!({"Do": method, "head_commit_id": head, "MergeMessageField": message}), 0);
        loop {
            tries += 1;
            match self.0.send(Method::POST, &format!("pulls/{number}/merge"), request.clone()).await {
                Err(Error::Refused { status: 405, message, .. })
                    if message.contains("again later") && tries < MERGE_TRIES_MAX =>
                {
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                merged => return merged.map(drop),
            }
        }
    }

    async fn line_remarks(&self, number: u64, reviews: &[Value]) -> Result<Vec<Remark>> {
        let mut remarks = Vec::new();
        for review in reviews.iter().filter(|review| review["comments_count"] != 0) {
            let comments = self.0.list(&format!("pulls/{number}/reviews/{}/comments", review["id"]), None).await?;
            remarks.extend(comments.iter().filter(|said| said["resolver"].is_null()).map(|said| remark("line", said)));
        }
        Ok(remarks)
    }
}
