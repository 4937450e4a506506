//! Tokens, and who a request is from.

use ostler_core::hosting::{Happening, Person, Scope, Token};
use ostler_core::{Millis, name_of, sha256, text};
use ostler_store::Select;
use serde_json::json;

use super::orgs::ensure_user;
use crate::{DAY_MS, Engine, Problem, ProblemKind, Result, now};

const LIFETIME_DEFAULT: Millis = 90 * DAY_MS;
const LIFETIME_MAX: Millis = 10 * 366 * DAY_MS;
/// For one user, at one time.
const TOKENS_MAX: usize = 1000;

#[derive(Debug, Clone)]
pub struct Principal {
    pub person: Person,
    /// `None` for the operator, and for the server itself.
    pub(super) token: Option<Token>,
}

pub struct NewToken {
    pub user: Option<String>,
    pub scopes: Vec<Scope>,
    pub agent: Option<String>,
    pub model: Option<String>,
    pub lifetime: Option<Millis>,
}

impl Principal {
    /// Whoever can open the daemon's private socket.
    pub fn operator() -> Self {
        Self::named("operator")
    }

    pub(super) fn named(user: &str) -> Self {
        Self { person: Person { user: user.into(), ..Person::default() }, token: None }
    }

    /// Anyone may say that an agent acts for them. It only takes rights away.
    pub fn through_agent(mut self, agent: Option<&str>) -> Self {
        self.person.agent =
            self.person.agent.or(agent.map(|name| if text::is_name(name) { name } else { "agent" }.into()));
        self
    }

    pub fn token(&self) -> Option<&Token> {
        self.token.as_ref()
    }

    pub fn require(&self, scope: Scope) -> Result<()> {
        if self.token.as_ref().is_some_and(|token| !token.allows(scope)) {
            let scope = name_of(scope);
            let hint = format!(
                "The server's operator can make one: `ostler token create --user {} --scope {scope}`.",
                self.person.user
            );
            return Err(Problem::forbidden(format!("this needs a token with the scope {scope}")).hint(hint));
        }
        if matches!(scope, Scope::RepoAdmin | Scope::OrgAdmin | Scope::Worker) { self.require_person() } else { Ok(()) }
    }

    pub(super) fn require_person(&self) -> Result<()> {
        let refusal = |agent| {
            Problem::forbidden(format!("only a person can decide this, and the request comes from the agent {agent}"))
        };
        self.person.agent.as_ref().map_or(Ok(()), |agent| Err(refusal(agent)))
    }

    pub(super) fn require_operator(&self) -> Result<()> {
        let refusal = || Problem::forbidden("only the server's operator can do this, on the server's own machine");
        self.token.is_none().then_some(()).ok_or_else(refusal)
    }

    /// A token sees itself and those that it made.
    fn oversees(&self, other: &Token) -> bool {
        self.token.as_ref().is_none_or(|own| own.digest == other.digest || other.parent.as_ref() == Some(&own.digest))
    }
}

fn unauthenticated(why: &str) -> Problem {
    Problem::of(ProblemKind::Unauthenticated, why)
        .hint("The server's operator makes one with `ostler token create --user NAME`.")
}

fn happening(token: &Token, what: &str) -> Happening {
    let detail =
        json!({"id": token.id(), "scopes": token.scopes, "agent": token.holder.agent, "expires_at": token.expires_at});
    Happening { org: token.holder.user.clone(), repo: None, what: what.into(), detail }
}

impl Engine {
    pub fn authenticate(&self, secret: Option<&str>) -> Result<Principal> {
        self.holder_of(&sha256(secret.ok_or_else(|| unauthenticated("this needs a token"))?))
    }

    /// Refuses once its token has ended.
    pub fn renew(&self, who: Principal) -> Result<Principal> {
        who.token.iter().try_for_each(|token| self.holder_of(&token.digest).map(drop)).map(|()| who)
    }

    fn holder_of(&self, digest: &str) -> Result<Principal> {
        match self
            .store
            .record::<Token>("", digest)?
            .ok_or_else(|| unauthenticated("the token is unknown, or was revoked"))?
        {
            token if token.expires_at <= now() => Err(unauthenticated("the token has expired")),
            token => Ok(Principal { person: token.holder.clone(), token: Some(token) }),
        }
    }

    /// Gives its text too, which is shown this once.
    pub fn create_token(&self, who: &Principal, new: NewToken) -> Result<(Token, String)> {
        let NewToken { user, mut scopes, agent, model, lifetime } = new;
        if let Some(own) = &who.token {
            who.require_person()?;
            if own.parent.is_some() || user.as_ref().is_some_and(|user| !user.eq_ignore_ascii_case(&who.person.user)) {
                who.require_operator()?;
            }
            scopes.iter().try_for_each(|scope| who.require(*scope))?;
        }
        let user = who
            .token
            .as_ref()
            .map(|own| own.holder.user.clone())
            .or(user)
            .ok_or_else(|| Problem::usage("name the token's user"))?;
        scopes.sort();
        scopes.dedup();
        let is_model =
            |model: &String| (1..=200).contains(&model.len()) && model.bytes().all(|byte| byte.is_ascii_graphic());
        let fault = match () {
            () if scopes.is_empty() => Some("a token needs a scope"),
            () if !agent.as_deref().is_none_or(text::is_name) || !model.as_ref().is_none_or(is_model) => {
                Some("an agent or a model is named by one word")
            }
            () if agent.is_none() && model.is_some() => Some("a token that names a model must name its agent too"),
            () if agent.is_some()
                && scopes.iter().any(|scope| matches!(scope, Scope::RepoAdmin | Scope::OrgAdmin | Scope::Worker)) =>
            {
                Some("an agent's token cannot have an admin's scope")
            }
            () if lifetime.is_some_and(|lifetime| !(1..=LIFETIME_MAX).contains(&lifetime)) => {
                Some("a token lasts for ten years at most, and not for no time")
            }
            () => None,
        };
        fault.map_or(Ok(()), |fault| Err(Problem::usage(fault)))?;
        let (secret, at) = (format!("ost_{}", super::random_secret()?), now());
        self.store.amend(|db| {
            let holder = Person { user: ensure_user(db, &user, at)?, agent, model };
            let (expired, live): (Vec<_>, Vec<_>) = db
                .list::<Token>(&Select::default().tagged(&holder.user))?
                .into_iter()
                .partition(|token| token.expires_at <= at);
            expired.iter().try_for_each(|token| db.remove(token))?;
            if live.len() >= TOKENS_MAX {
                return Err(Problem::refused(format!("{user} has {TOKENS_MAX} tokens")).hint("Revoke some."));
            }
            // It may have been revoked since the request began.
            if who.token.as_ref().is_some_and(|own| !live.contains(own)) {
                return Err(unauthenticated("the token was revoked"));
            }
            let expires_at = (at + lifetime.unwrap_or(LIFETIME_DEFAULT))
                .min(who.token.as_ref().map_or(Millis::MAX, |own| own.expires_at));
            let parent = who.token.as_ref().map(|own| own.digest.clone());
            let token = Token { digest: sha256(&secret), holder, scopes, created_at: at, expires_at, parent };
            db.put(&token)?;
            db.log(&who.person.to_string(), at, happening(&token, "token.created"))?;
            Ok((token, secret))
        })
    }

    pub fn tokens(&self, who: &Principal) -> Result<Vec<Token>> {
        let tags = Vec::from_iter(who.token.iter().map(|own| own.holder.user.clone()));
        Ok(self
            .store
            .records(&Select { tags, ..Select::default() })?
            .into_iter()
            .filter(|token| who.oversees(token))
            .collect())
    }

    /// Those that it made end with it.
    pub fn revoke_token(&self, who: &Principal, id: &str) -> Result<()> {
        let token = self
            .tokens(who)?
            .into_iter()
            .find(|token| token.id() == id)
            .ok_or_else(|| Problem::not_found("that token"))?;
        let holder = Principal { person: token.holder.clone(), token: Some(token) };
        self.store.amend(|db| {
            for token in
                db.list(&Select::default().tagged(&holder.person.user))?.iter().filter(|token| holder.oversees(token))
            {
                db.remove(token)?;
                db.log(&who.person.to_string(), now(), happening(token, "token.revoked"))?;
            }
            Result::Ok(())
        })?;
        self.announce();
        Ok(())
    }
}
