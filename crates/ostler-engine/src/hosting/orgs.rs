//! Users and organisations: their members, their settings and their quotas.

use std::sync::Arc;

use ostler_core::hosting::{Happening, Org, Repo, Role, Scope, Seat, Usage, is_handle};
use ostler_core::policy::Policy;
use ostler_core::run::Run;
use ostler_core::{Millis, name_of, text};
use ostler_store::{Amendment, Operation, Select};
use serde_json::{Value, json};

use super::{Principal, within};
use crate::config::shared_policy;
use crate::{DAY_MS, Engine, Problem, Result, now};

/// What any write counts as at least, since it takes a row and a line of the log.
const WRITE_BYTES: u64 = 256;

/// Someone who has been let into an organisation.
#[derive(Clone)]
pub struct Member {
    pub(super) engine: Arc<Engine>,
    pub who: Principal,
    pub org: Org,
    pub role: Role,
}

/// What is left out stays as it is.
#[derive(Default, serde::Serialize)]
pub struct OrgChanges {
    pub policy: Option<String>,
    pub keep_days: Option<f64>,
    pub stopped: Option<Option<String>>,
    /// Repositories, MiB of git, and MiB of text in a day.
    pub quota: [Option<u64>; 3],
}

fn create(db: &Amendment<'_>, name: &str, is_user: bool, admin: &str, at: Millis) -> Result<Org> {
    if !is_handle(name) {
        let problem = Problem::usage(format!("`{}` cannot name a user or an organisation", text::head(name, 50)));
        return Err(
            problem.hint("Use up to 39 letters, digits, - and _, and no word of the server's own, such as api.")
        );
    }
    let org = Org { name: name.into(), is_user, created_at: at, ..Org::default() };
    db.put(&org)?;
    db.put(&Seat { org: name.into(), user: admin.into(), role: Role::Admin })?;
    db.log(
        "operator",
        at,
        Happening {
            org: name.into(),
            repo: None,
            what: "organization.created".into(),
            detail: json!({"admin": admin}),
        },
    )?;
    Ok(org)
}

/// Gives the name as it was first spelled.
pub(super) fn ensure_user(db: &Amendment<'_>, name: &str, at: Millis) -> Result<String> {
    match db.get::<Org>("", name)? {
        Some(org) if !org.is_user => Err(Problem::usage(format!("{name} is an organisation, and not a user"))),
        Some(user) => Ok(user.name),
        None => Ok(create(db, name, true, name, at)?.name),
    }
}

impl Engine {
    /// To one who is no member, an organisation does not exist.
    pub fn member(self: &Arc<Self>, who: &Principal, name: &str, scope: Scope) -> Result<Member> {
        who.require(scope)?;
        let absent = || Problem::not_found("that organisation");
        let org: Org = self.store.record("", name)?.ok_or_else(absent)?;
        let role = match who.token {
            Some(_) => self.store.record::<Seat>(&org.name, &who.person.user)?.ok_or_else(absent)?.role,
            None => Role::Admin,
        };
        let member = Member { engine: self.clone(), who: who.clone(), org, role };
        member.require(scope).map(|()| member)
    }

    pub fn memberships(self: &Arc<Self>, who: &Principal) -> Result<Vec<Member>> {
        who.require(Scope::RepoRead)?;
        let names: Vec<String> = match who.token {
            Some(_) => self
                .store
                .records::<Seat>(&Select::default().tagged(&who.person.user))?
                .into_iter()
                .map(|seat| seat.org)
                .collect(),
            None => self.store.records::<Org>(&Select::default())?.into_iter().map(|org| org.name).collect(),
        };
        names.iter().map(|name| self.member(who, name, Scope::RepoRead)).collect()
    }

    pub fn create_org(self: &Arc<Self>, who: &Principal, name: &str, admin: &str) -> Result<Member> {
        who.require_operator()?;
        self.store.amend(|db| {
            let admin = ensure_user(db, admin, now())?;
            db.get::<Org>("", name)?.map_or_else(
                || create(db, name, false, &admin, now()),
                |_| Err(Problem::refused(format!("the name {name} is taken"))),
            )
        })?;
        self.member(who, name, Scope::OrgAdmin)
    }

    pub(crate) fn floor_for(self: &Arc<Self>, run: &Run) -> Result<Policy> {
        run.order.hosted.as_ref().map_or(Ok(Policy::default()), |place| floor(&self.own_grant(&place.repo)?.org.policy))
    }

    /// The git directory of each repository whose payloads age out, with its number of days.
    pub(crate) fn retention_windows(&self, usual: Option<f64>) -> Result<Vec<(Option<String>, f64)>> {
        let mut windows = Vec::new();
        for repo in self.store.records::<Repo>(&Select::default())? {
            let days = self.store.record::<Org>("", &repo.org)?.and_then(|org| org.keep_days).or(usual);
            windows.extend(days.filter(|days| *days > 0.0).map(|days| (Some(repo.git_dir()), days)));
        }
        Ok(windows)
    }
}

fn floor(text: &str) -> Result<Policy> {
    if text.trim().is_empty() { Ok(Policy::default()) } else { shared_policy("the policy", text.as_bytes()) }
}

impl Member {
    pub fn require(&self, scope: Scope) -> Result<()> {
        self.who.require(scope)?;
        let narrow = || {
            Problem::forbidden(format!(
                "this needs the role {} in {}, and yours is {}",
                name_of(scope.least_role()),
                self.org.name,
                name_of(self.role)
            ))
        };
        (self.role >= scope.least_role()).then_some(()).ok_or_else(narrow)
    }

    pub(super) fn require_going(&self) -> Result<()> {
        let stopped = |why| {
            Problem::refused(format!("{} is stopped: {why}", self.org.name))
                .hint("An admin lifts that with `ostler org resume`.")
        };
        self.org.stopped.as_ref().map_or(Ok(()), |why| Err(stopped(why)))
    }

    pub(super) fn amend<T>(&self, change: impl FnOnce(&Amendment<'_>) -> Result<T>) -> Result<T> {
        self.engine.store.amend(change).inspect(|_| self.engine.announce())
    }

    /// For what a stop, or the day's quota, holds back.
    pub(super) fn write<T>(&self, bytes: usize, change: impl FnOnce(&Amendment<'_>) -> Result<T>) -> Result<T> {
        self.require_going()?;
        self.amend(|db| self.count(db, bytes).and_then(|()| change(db)))
    }

    pub(super) fn count(&self, db: &Amendment<'_>, bytes: usize) -> Result<()> {
        let (org, day, quota) = (self.org.name.clone(), now() / DAY_MS, self.org.quota.daily_mib);
        let used = db.get::<Usage>("", &org)?.filter(|usage| usage.day == day).map_or(0, |usage| usage.bytes);
        let bytes = used + WRITE_BYTES + bytes as u64;
        if bytes > quota.saturating_mul(1 << 20) {
            return Err(self.over_quota(&format!("{quota} MiB of text and events in a day"), "daily-mib"));
        }
        Ok(db.put(&Usage { org, day, bytes })?)
    }

    pub(super) fn over_quota(&self, quota: &str, flag: &str) -> Problem {
        let name = &self.org.name;
        Problem::refused(format!("{name} has used its quota of {quota}"))
            .hint(format!("The operator raises it with `ostler org set {name} --max-{flag} N`."))
    }

    pub(super) fn log_for(&self, db: &Amendment<'_>, repo: Option<&Repo>, what: &str, detail: Value) -> Result<()> {
        let happening = Happening {
            org: self.org.name.clone(),
            repo: repo.map(|repo| repo.name.clone()),
            what: what.into(),
            detail,
        };
        Ok(db.log(&self.who.person.to_string(), now(), happening)?)
    }

    pub fn seats(&self) -> Result<Vec<Seat>> {
        Ok(self.engine.store.records(&Select::under(&self.org.name))?)
    }

    /// With no role, the user is removed.
    pub fn seat(&self, user: &str, role: Option<Role>) -> Result<()> {
        self.amend(|db| {
            let unknown = || Problem::not_found("that user").hint("A user is made with their first token.");
            let user = db.get::<Org>("", user)?.filter(|it| it.is_user).ok_or_else(unknown)?.name;
            let seat = Seat { org: self.org.name.clone(), user, role: role.unwrap_or(Role::Reader) };
            role.map_or_else(|| db.remove(&seat), |_| db.put(&seat))?;
            let keeps_it = |seat: &Seat| seat.role == Role::Admin && (!self.org.is_user || seat.user == seat.org);
            if !db.list(&Select::under(&self.org.name))?.iter().any(keeps_it) {
                return Err(Problem::refused(format!("{} must stay an admin of {}", seat.user, seat.org)));
            }
            self.log_for(db, None, "organization.member_changed", json!({"user": seat.user, "role": role}))
        })
    }

    pub fn configure(&mut self, changes: OrgChanges) -> Result<()> {
        changes.quota.iter().flatten().try_for_each(|_| self.who.require_operator())?;
        changes
            .policy
            .iter()
            .try_for_each(|policy| within("the policy", policy, 64 << 10).and_then(|()| floor(policy).map(drop)))?;
        changes.stopped.iter().flatten().try_for_each(|reason| within("the reason", reason, 1000))?;
        if changes.keep_days.is_some_and(|days| !(0.0..).contains(&days)) {
            return Err(Problem::usage("the days to keep must be zero or more"));
        }
        let what = changes.stopped.as_ref().map_or("organization.edited", |why| {
            if why.is_some() { "organization.stopped" } else { "organization.resumed" }
        });
        self.org = self.amend(|db| {
            self.log_for(db, None, what, json!(changes))?;
            let mut org: Org = db.get("", &self.org.name)?.unwrap_or(self.org.clone());
            (org.policy, org.keep_days) = (changes.policy.unwrap_or(org.policy), changes.keep_days.or(org.keep_days));
            org.stopped = changes.stopped.unwrap_or(org.stopped);
            for (limit, given) in
                [&mut org.quota.repos, &mut org.quota.git_mib, &mut org.quota.daily_mib].into_iter().zip(changes.quota)
            {
                *limit = given.unwrap_or(*limit);
            }
            Ok(db.put(&org).map(|()| org)?)
        })?;
        self.repos()?.iter().for_each(|grant| self.engine.nudge_repo(&grant.repo.id));
        Ok(())
    }

    /// The bytes of its repositories, and those of the text that it has sent today.
    pub fn usage(&self) -> Result<[u64; 2]> {
        let today = self.engine.store.record::<Usage>("", &self.org.name)?.filter(|usage| usage.day == now() / DAY_MS);
        Ok([self.repos()?.iter().map(|grant| grant.repo.bytes).sum(), today.map_or(0, |usage| usage.bytes)])
    }

    /// One page, oldest first.
    pub fn audit(&self, after: u64) -> Result<Vec<Operation>> {
        Ok(self.engine.store.happenings(&self.org.name, None, after)?)
    }
}
