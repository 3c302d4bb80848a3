//! Who may use the routes: someone with the password, and not through another site's page.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use axum::{
    extract::{ConnectInfo, Request, State},
    http::{
        HeaderName, Method, StatusCode,
        header::{AUTHORIZATION, COOKIE, HOST, ORIGIN, RETRY_AFTER, SET_COOKIE, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{AppendHeaders, IntoResponse, Response},
};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};
use tidegate::{ConfigError, Key, KeyedLimiter, Quota};

use crate::problem::Problem;

const GUESSES_A_MINUTE_BY_ADDRESS: u32 = 10;
const GUESSES_A_MINUTE_IN_ALL: u32 = 100;
const MOST_ADDRESSES: usize = 4_096;

pub(crate) struct Access {
    /// Salted, so that the time a comparison takes says nothing of the password.
    password_hash: [u8; 32],
    salt: [u8; 16],
    /// Marks a browser that has given the password before. It opens nothing, but its guesses are
    /// counted apart, so a stranger's cannot lock an operator out during an incident.
    cookie: String,
    /// Locked from the look to the charge, so that parallel guesses cannot all slip through.
    guesses: Mutex<[KeyedLimiter<Key>; 2]>,
}

enum Denial {
    NoPassword,
    TooManyGuesses(Duration),
}

fn random_bytes() -> Result<[u8; 16], ConfigError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| ConfigError::new("password", format!("it cannot be salted: {error}")))?;
    Ok(bytes)
}

fn hash(salt: &[u8], password: &[u8]) -> [u8; 32] {
    Sha256::new_with_prefix(salt).chain_update(password).finalize().into()
}

fn header(request: &Request, name: HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

impl Access {
    pub(crate) fn new(password: &str) -> Result<Self, ConfigError> {
        if password.trim().is_empty() {
            return Err(ConfigError::new("password", "it is blank, which would let anyone in"));
        }
        let limiter = |limit| {
            Quota::per_minute(limit)
                .map(|quota| KeyedLimiter::builder(quota).max_keys(MOST_ADDRESSES).build())
        };
        let guesses = [limiter(GUESSES_A_MINUTE_BY_ADDRESS)?, limiter(GUESSES_A_MINUTE_IN_ALL)?];
        let salt = random_bytes()?;
        Ok(Self {
            password_hash: hash(&salt, password.as_bytes()),
            salt,
            cookie: format!("tidegate-admin={}", BASE64_URL_SAFE_NO_PAD.encode(random_bytes()?)),
            guesses: Mutex::new(guesses),
        })
    }

    fn has_cookie(&self, request: &Request) -> bool {
        let lines = request.headers().get_all(COOKIE).iter().filter_map(|it| it.to_str().ok());
        lines.flat_map(|line| line.split(';')).any(|cookie| cookie.trim() == self.cookie)
    }

    fn check_password(&self, request: &Request, has_cookie: bool) -> Result<(), Denial> {
        let guess = basic_password(request).ok_or(Denial::NoPassword)?;
        let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
        let group = Key::new(if has_cookie { "known" } else { "strangers" });
        let sender = peer.map_or_else(|| group.clone(), |peer| Key::new((&group, peer.ip())));

        let guesses = self.guesses.lock().unwrap_or_else(PoisonError::into_inner);
        let counters = [(&guesses[0], sender), (&guesses[1], group)];
        // The right password waits too. Otherwise the answer would still tell a guesser which it is.
        let waits = counters.iter().filter_map(|(limiter, key)| limiter.peek(key).retry_after());
        if let Some(wait) = waits.max() {
            return Err(Denial::TooManyGuesses(wait));
        }
        if hash(&self.salt, &guess) == self.password_hash {
            return Ok(());
        }
        for (limiter, key) in &counters {
            // A cost of 1 always fits, and a full table evicts.
            let _ = limiter.check(key);
        }
        Err(Denial::NoPassword)
    }
}

fn basic_password(request: &Request) -> Option<Vec<u8>> {
    let (scheme, encoded) = header(request, AUTHORIZATION)?.split_once(' ')?;
    let mut pair = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    let colon = pair.iter().position(|&byte| byte == b':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| pair.split_off(colon + 1))
}

/// A browser sends a remembered password with any site's request. A change also needs a JSON body,
/// which no form can send; this check holds even under an app's permissive CORS layer.
fn is_from_another_site(request: &Request) -> bool {
    let fetch = |name| header(request, HeaderName::from_static(name));
    if request.method() == Method::GET && fetch("sec-fetch-dest") == Some("document") {
        // A link was followed, and the linking page cannot read the answer.
        return false;
    }
    match (fetch("sec-fetch-site"), header(request, ORIGIN)) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        // Over plain HTTP, browsers send only the origin.
        (None, Some(origin)) => {
            let host = header(request, HOST).or(request.uri().authority().map(|it| it.as_str()));
            origin.split_once("://").is_none_or(|(_, authority)| Some(authority) != host)
        }
        (None, None) => false,
    }
}

pub(crate) async fn guard(
    State(access): State<Arc<Access>>,
    request: Request,
    next: Next,
) -> Response {
    if is_from_another_site(&request) {
        let cause = "the request comes from another site, or a proxy has changed its Host header";
        return Problem::new(StatusCode::FORBIDDEN, cause).into_response();
    }
    let has_cookie = access.has_cookie(&request);
    match access.check_password(&request, has_cookie) {
        Ok(()) => {
            let cookie = (!has_cookie)
                .then(|| (SET_COOKIE, format!("{}; HttpOnly; SameSite=Lax", access.cookie)));
            (AppendHeaders(cookie), next.run(request).await).into_response()
        }
        Err(Denial::NoPassword) => {
            let challenge = [(WWW_AUTHENTICATE, r#"Basic realm="Tidegate", charset="UTF-8""#)];
            let cause = "the password is missing or wrong";
            (challenge, Problem::new(StatusCode::UNAUTHORIZED, cause)).into_response()
        }
        Err(Denial::TooManyGuesses(wait)) => {
            let seconds = wait.as_secs() + 1;
            let cause = format!("too many wrong passwords; try again in {seconds} s");
            ([(RETRY_AFTER, seconds)], Problem::new(StatusCode::TOO_MANY_REQUESTS, cause))
                .into_response()
        }
    }
}
