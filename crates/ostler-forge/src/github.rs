//! GitHub, and GitHub Enterprise.

use async_trait::async_trait;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{Api, CheckResult, Forge, Remark, Result, remark, statuses, string, words};

pub(crate) struct GitHub(pub Api);

#[async_trait]
impl Forge for GitHub {
    fn api(&self) -> &Api {
        &self.0
    }

    fn is_sure_of_conflicts(&self) -> bool {
        true
    }

    async fn find_pull(&self, branch: &str) -> Result<Option<u64>> {
        let pulls = self.0.list(&format!("pulls?state=all&head={}:{branch}", self.0.location.owner), None).await?;
        Ok(pulls.iter().find(|pull| pull["head"]["ref"] == branch).and_then(|pull| pull["number"].as_u64()))
    }

    async fn merge(&self, number: u64, head: &str, method: &str, message: &str) -> Result<()> {
        let request = json!({"sha": head, "merge_method": method, "commit_message": message});
        self.0.send(Method::PUT, &format!("pulls/{number}/merge"), request).await.map(drop)
    }

    async fn line_remarks(&self, number: u64, _: &[Value]) -> Result<Vec<Remark>> {
        Ok(self
            .0
            .list(&format!("pulls/{number}/comments"), None)
            .await?
            .iter()
            .map(|said| remark("line", said))
            .collect())
    }

    async fn results(&self, commit: &str) -> Result<Vec<CheckResult>> {
        let runs = self.0.list(&format!("commits/{commit}/check-runs"), Some("check_runs")).await?;
        let result = |run: &Value| CheckResult {
            name: string(&run["name"]),
            passed: run["conclusion"]
                .as_str()
                .map(|conclusion| ["success", "neutral", "skipped"].contains(&conclusion)),
            detail: words([
                &run["output"]["title"],
                &run["output"]["summary"],
                &run["output"]["text"],
                &run["html_url"],
            ]),
        };
        Ok(statuses(&self.0, commit).await?.into_iter().chain(runs.iter().map(result)).collect())
    }
}
