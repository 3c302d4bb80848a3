//! Direct calls and guards get what the layer gets.

use std::sync::Arc;

use axum::{Router, routing::get};
use tidegate::{
    Error, ErrorKind, GlobalLimiter, Guard, KeyedLimiter, Limiter, MemoryStore, OnStoreError,
    Quota, RateLimitLayer, Receipts, Rule, Rules, RulesBuilder, WhenFull,
    store::{StoreError, StoreErrorKind},
};

use crate::{
    flaky_store::{FlakyStore, Health},
    support::{Log, Site, api, request, send, statuses},
};

on_each_store!(
    queries_pass_or_fail_together,
    each_query_has_its_own_receipt,
    queries_that_cannot_be_joined_charge_nothing,
    an_impossible_cost_is_one_shadow_refusal,
    a_request_is_charged_once_however_many_guards_name_the_rule,
    a_guard_with_its_own_key_follows_the_plan,
);

fn calls_and_tokens() -> RulesBuilder {
    Rules::builder()
        .rule("calls", Rule::fixed_window(10, "1m"))
        .rule("tokens", Rule::fixed_window(1_000, "1m"))
}

async fn left(limiter: &Limiter) -> [u32; 2] {
    let left = async |rule| limiter.peek(rule, "tenant").await.unwrap().remaining();
    [left("calls").await, left("tokens").await]
}

async fn queries_pass_or_fail_together(site: Site) {
    let limiter = site.limiter(calls_and_tokens());
    let both = |tokens| {
        limiter
            .all([limiter.query("calls", "tenant"), limiter.query("tokens", "tenant").cost(tokens)])
    };
    assert_eq!(both(600).reserve().await.unwrap().len(), 2);
    for _ in 0..9 {
        assert_eq!(both(600).reserve().await.unwrap_err().rule(), Some("tokens"));
    }
    let refused = both(600).check().await.unwrap();
    assert_eq!((refused.is_allowed(), refused.rule()), (false, "tokens"));
    assert_eq!(both(600).limit().await.unwrap_err().kind(), ErrorKind::Limited);
    assert_eq!(both(1_001).check().await.unwrap_err().kind(), ErrorKind::CostExceedsCapacity);
    assert_eq!(left(&limiter).await, [9, 400]);

    let tightest = both(399).limit().await.unwrap();
    assert_eq!((tightest.rule(), tightest.remaining()), ("tokens", 1));
}

async fn each_query_has_its_own_receipt(site: Site) {
    let limiter = site.limiter(calls_and_tokens());
    let queries = [
        limiter.query("tokens", "tenant").cost(600),
        limiter.query("calls", "tenant"),
        limiter.query("calls", "other").quota(Quota::gcra(1, "1h").unwrap()),
    ];
    let [tokens, calls, other] = limiter.all(queries).reserve().await.unwrap().try_into().unwrap();
    assert_eq!([&tokens, &calls, &other].map(|it| it.decision().limit()), [1_000, 10, 1]);
    tokens.settle(120).await.unwrap();
    assert_eq!(left(&limiter).await, [9, 880]);
    calls.refund().await.unwrap();
    assert_eq!(left(&limiter).await, [10, 880]);
}

async fn queries_that_cannot_be_joined_charge_nothing(site: Site) {
    let (limiter, other) = (site.limiter(calls_and_tokens()), site.limiter(calls_and_tokens()));
    let call = || limiter.query("calls", "tenant");
    for (queries, cause) in [
        (vec![], "no query"),
        (vec![call(), call()], "same rule and key"),
        (vec![call(), other.query("tokens", "tenant")], "another limiter"),
        (vec![call(), limiter.query("none", "tenant")], "no rule is named"),
        ((0..257).map(|key| limiter.query("calls", key)).collect(), "at most 256"),
    ] {
        let error = limiter.all(queries).check().await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(left(&limiter).await, [10, 1_000]);
}

async fn an_impossible_cost_is_one_shadow_refusal(site: Site) {
    let (log, limiter) = (Log::capture(), site.limiter(api(Rule::new(3, "1m").shadow())));
    let query = || limiter.query("api", "key").cost(4);
    let receipt = query().reserve().await.unwrap();
    let waited = query().wait().await.unwrap().into();
    for decision in [query().check().await.unwrap(), waited, receipt.decision()] {
        assert!(decision.is_allowed() && decision.is_shadow_refusal());
    }
    assert_eq!((log.count("would have refused"), log.count("allowed")), (3, 0));
    receipt.settle(2).await.unwrap();
    assert_eq!(limiter.peek("api", "key").await.unwrap().remaining(), 3);
}

async fn a_request_is_charged_once_however_many_guards_name_the_rule(site: Site) {
    let limiter = site.limiter(api(Rule::new(2, "1m").manual()));
    let handler = async |guard: Guard, another: Guard, receipts: Receipts| {
        let (first, second) = tokio::try_join!(guard.check("api"), another.check("api"))?;
        assert!(receipts.take("api").is_some() && receipts.take("api").is_none());
        let all = [first, second, guard.check("api").await?];
        Ok::<_, Error>(format!("{:?}", all.map(|decision| decision.unwrap().remaining())))
    };
    let app = Router::new().route("/", get(handler)).layer(RateLimitLayer::new(limiter));
    for expected in ["[1, 1, 1]", "[0, 0, 0]"] {
        assert_eq!(send(&app, request("/")).await.body, expected);
    }
    assert_eq!(send(&app, request("/")).await.status, 429);
}

async fn a_guard_with_its_own_key_follows_the_plan(site: Site) {
    let (rule, paid) = (|| Rule::new(1, "1m").manual(), Quota::new(3, "1m").ok());
    for rule in [rule().plan(move |_| paid), rule().plan_async(move |_| async move { paid })] {
        let handler =
            async |guard: Guard| Ok::<_, Error>((guard.check_key("api", 7, 1).await?, ()));
        let layer = RateLimitLayer::new(site.limiter(api(rule)));
        let app = Router::new().route("/", get(handler)).layer(layer);
        assert_eq!(send(&app, request("/")).await.header("x-ratelimit-limit"), "3");
        assert_eq!(statuses(&app, ["/"; 3].map(request)).await, [200, 200, 429]);
    }
}

#[tokio::test]
async fn memory_behind_a_pointer_is_still_memory() {
    let store = MemoryStore::new();
    let limiter = || {
        let rule = Rule::new(2, "1m").max_keys(2).when_full(WhenFull::Refuse);
        Limiter::builder(api(rule).build().unwrap())
    };
    let (boxed, bare) =
        (limiter().store(Arc::new(store.clone())).build(), limiter().store(store.clone()).build());
    for key in 0..50 {
        let error = boxed.check("api", key).await.err().map(|error| error.kind());
        assert_eq!(error, (key >= 2).then_some(ErrorKind::TableFull));
    }
    assert_eq!((store.key_count(), bare.peek("api", 0).await.unwrap().remaining()), (2, 1));
}

#[tokio::test]
#[deny(unused_must_use, unfulfilled_lint_expectations)]
async fn only_a_refusal_that_could_go_unnoticed_is_a_warning() -> Result<(), Error> {
    let limiter = Site::default().limiter(api(Rule::new(9, "1m")));
    let (query, quota) = (|| limiter.query("api", 0), Quota::per_minute(9)?);
    #[expect(unused_must_use)]
    limiter.check("api", 0).await?;
    #[expect(unused_must_use)]
    limiter.all([query()]).check().await?;
    limiter.limit("api", 0).await?;
    limiter.wait("api", 0).await?;
    limiter.all([query()]).limit().await?;
    let (keyed, global) = (KeyedLimiter::<u8>::new(quota), GlobalLimiter::new(quota));
    #[expect(unused_must_use)]
    keyed.check(&0)?;
    #[expect(unused_must_use)]
    global.check();
    keyed.wait(&0).await?;
    global.wait().blocking()?;
    let _handler = async |guard: Guard| {
        guard.check("api").await?;
        guard.check_key("api", 0, 1).await?;
        Ok::<_, Error>(())
    };
    assert_eq!(query().peek().await?.remaining(), 4);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_error_printed_with_its_chain_gives_the_cause_once() {
    let (limiter, store, _) =
        FlakyStore::behind(api(Rule::new(1, "1m").on_store_error(OnStoreError::Deny)));
    store.set(Health::Failing(StoreErrorKind::Denied));
    let failed = limiter.check("api", "key").await.unwrap_err();
    assert_eq!(failed.store_error().unwrap().kind(), StoreErrorKind::Denied);

    let broken = |message| {
        StoreError::new(StoreErrorKind::Unavailable, message)
            .caused_by(std::io::Error::other("eof"))
    };
    let bad_plan = "[rules.api]\nlimit = 1\nwindow = '1m'\nplans = { pro = { limt = 5 } }";
    for (error, cause) in [
        (failed, "out of order"),
        (Rules::from_file("no-such-file.toml").unwrap_err().into(), "os error 2"),
        (Rules::from_toml(bad_plan).unwrap_err().into(), "unknown field"),
        (Quota::per_minute(1).unwrap().check_cost(2).unwrap_err().into(), "never fit"),
        (Error::from(broken("no reply: eof")), "eof"),
        (Error::from(broken("no reply")), "eof"),
    ] {
        let chain =
            std::iter::successors(Some(&error as &dyn std::error::Error), |it| (*it).source());
        let printed = String::from_iter(chain.map(|it| format!("{it}\n")));
        assert_eq!(printed.matches(cause).count(), 1, "{printed}");
    }
}
