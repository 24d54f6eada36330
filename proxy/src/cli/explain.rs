//! `shunt explain`.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use itertools::Itertools;
use serde_json::{Value, json};

use super::cluster_config::{self, ConfigOrigin};
use super::output::{Output, table};
use super::probe::{self, ProbeArgs};
use super::recent_traffic::RecentTraffic;
use super::target::TypedTarget;
use crate::config::Flags;
use crate::inspect::{Live, Query, Reply};
use crate::net::{Family, Protocol};
use crate::plan::Client;
use crate::plan::explain::{Answer, Explanation, Origin, Question, Target, Verdict};
use crate::probe::Report;

const EXAMPLES: &str = "\
Examples:
  shunt explain web -n default
  shunt explain web.default.svc.cluster.local:80
  shunt explain web --probe
  shunt explain web -n shop --from-pod client-7
  shunt explain 10.96.0.10:53 --protocol udp
  shunt explain [2001:db8::7]:443 --from 2001:db8:1::9
  shunt explain default/web --kubeconfig ~/.kube/config --hostname-override node-1";

/// The longest list that the text shows. JSON has all.
const MAX_LISTED: usize = 20;

/// Say what becomes of a connection to an address or a Service, and why
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct ExplainArgs {
    /// An address, or a Service as NAME, NAMESPACE/NAME or its DNS name; each may end in :PORT
    target: TypedTarget,
    /// The Service's namespace [default: default]
    #[arg(short, long)]
    namespace: Option<String>,
    /// The client's address, or pod, node or outside [default: pod for a cluster IP, else outside]
    #[arg(long, value_name = "IP", value_parser = origin)]
    from: Option<Origin>,
    /// TCP, UDP or SCTP [default: TCP for ADDRESS:PORT, else all]
    #[arg(long)]
    protocol: Option<Protocol>,
    #[command(flatten)]
    probe: ProbeArgs,
    #[command(flatten)]
    output: Output,
}

fn origin(text: &str) -> Result<Origin, &'static str> {
    Ok(match text.trim().to_ascii_lowercase().as_str() {
        "pod" => Origin::Kind(Client::Pod),
        "node" => Origin::Kind(Client::Node),
        "outside" => Origin::Kind(Client::Outside),
        address => {
            let ip = address.trim_matches(['[', ']']).parse::<IpAddr>();
            Origin::Address(
                ip.map_err(|_| "give an IP address, or pod, node or outside")?.to_canonical(),
            )
        }
    })
}

pub(super) fn run(options: &ExplainArgs, flags: &Flags) -> Result<bool> {
    let ExplainArgs { target, namespace, from, protocol, probe, output } = options;
    let target = target.resolve(namespace.as_deref())?;
    let (sender, prober) = probe.sender(*from, namespace.as_deref(), &target, flags)?.unzip();
    let from = prober.or(*from);
    if let (Some(to), Some(from)) = (target.ip(), from)
        && !from.can_reach(Family::of(to))
    {
        bail!("the client and {to} are not of one IP family");
    }
    let question = Question { target, from, protocol: *protocol };
    let query = Query::Explain(question.clone());
    let (reply, config) = match super::block_on(cluster_config::settings(flags))? {
        Some((settings, origin)) => {
            (super::block_on(super::ask_source(&query, &settings))?, Some(origin))
        }
        None => (super::ask(&query, flags)?, None),
    };
    let Reply::Explained(explanation, live) = reply else {
        bail!("the running shunt answered another question");
    };
    let probed = sender.map(|sender| Report::of(&sender, &explanation.answers)).transpose()?;
    let has_traffic = live.is_some() && !explanation.answers.is_empty();
    let traffic = has_traffic.then(|| super::block_on(RecentTraffic::of(&explanation.answers)));
    let traffic = traffic.transpose()?;
    let report = ExplainOutput { options, question, config, explanation, live, probed, traffic };
    output.print(&report.json(), |out| report.write(out))?;
    Ok(report.is_healthy())
}

struct ExplainOutput<'a> {
    options: &'a ExplainArgs,
    question: Question,
    config: Option<ConfigOrigin>,
    explanation: Explanation,
    live: Option<Live>,
    probed: Option<Report>,
    traffic: Option<RecentTraffic>,
}

impl ExplainOutput<'_> {
    fn is_healthy(&self) -> bool {
        let answers = &self.explanation.answers;
        !answers.is_empty()
            && self.probed.as_ref().is_none_or(|probed| probed.ok)
            && answers.iter().all(|answer| answer.verdict == Verdict::Forward && !answer.is_taken)
            && self.live.as_ref().is_none_or(|live| live.drift.is_empty())
            && !self.traffic.iter().any(|it| it.is_failing(self.options.from.is_some()))
    }

    fn answers(&self) -> impl Iterator<Item = (&Answer, Option<&Vec<String>>)> {
        let layers = |index: usize| self.live.as_ref()?.fast_path.get(index);
        self.explanation
            .answers
            .iter()
            .enumerate()
            .map(move |(index, answer)| (answer, layers(index)))
    }

    fn not_ready_for_direct(&self, answer: &Answer) -> Option<&Vec<SocketAddr>> {
        let index = self.explanation.answers.iter().position(|it| it.planned == answer.planned)?;
        self.live.as_ref()?.not_ready_for_direct.get(index)
    }

    fn json(&self) -> Value {
        let mut answers = self.answers().map(|(answer, layers)| {
            let (not_ready, mut answer) = (self.not_ready_for_direct(answer), json!(answer));
            answer["not_ready_for_direct"] = json!(not_ready);
            answer["fast_path"] = json!(layers);
            answer
        });
        let mut report = match &self.question.target {
            Target::Address(_) => answers.next().unwrap_or_else(
                || json!({ "verdict": Verdict::Untouched, "backends": [], "masquerade": false }),
            ),
            Target::Ip(ip) => json!({ "address": ip, "frontends": answers.collect_vec() }),
            Target::Service(key) | Target::ServicePort(key, _) => {
                json!({ "service": key.to_string(), "frontends": answers.collect_vec() })
            }
        };
        report["probe"] = json!(self.probed);
        report["config"] = json!(self.config);
        report["traffic"] = json!(self.traffic);
        report["notes"] = json!(self.explanation.notes);
        report["kernel"] = json!(self.live.as_ref().map(|Live { drift, .. }| {
            json!({ "agrees": drift.is_empty(), "differences": drift.count, "examples": drift.examples })
        }));
        report
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_plan(out)?;
        self.probed.iter().try_for_each(|probed| probe::write(out, probed))
    }

    fn write_plan(&self, out: &mut dyn Write) -> io::Result<()> {
        let Explanation { answers, notes } = &self.explanation;
        match &self.question.target {
            _ if !answers.is_empty() => {}
            Target::Address(address) => {
                let protocol = self.options.protocol.unwrap_or(Protocol::Tcp);
                writeln!(out, "No Service has {address}/{protocol} on this node.")?;
            }
            Target::Ip(ip) => {
                writeln!(out, "No Service has {ip} on this node.")?;
                if let Some(meant) = with_brackets(*ip) {
                    writeln!(out, "For an IPv6 address with a port, write {meant}.")?;
                }
            }
            Target::Service(key) => writeln!(out, "shunt proxies nothing for {key} on this node.")?,
            Target::ServicePort(key, port) => {
                writeln!(out, "shunt proxies nothing for port {port:?} of {key} on this node.")?;
            }
        }
        for (index, (answer, layers)) in self.answers().enumerate() {
            writeln!(out, "{}{}", if index > 0 { "\n" } else { "" }, heading(answer))?;
            table(out, |out| self.write_answer(out, answer, layers))?;
        }
        self.traffic.iter().try_for_each(|traffic| traffic.write(out))?;
        notes.iter().try_for_each(|note| writeln!(out, "Note: {note}"))?;
        self.config.iter().try_for_each(|config| writeln!(out, "{config}"))?;
        match self.live.as_ref().map(|live| &live.drift) {
            None => Ok(()),
            Some(drift) if drift.is_empty() => writeln!(out, "The kernel agrees with the plan."),
            Some(drift) => {
                writeln!(
                    out,
                    "The kernel DIFFERS from the plan; shunt repairs that within a sync period:"
                )?;
                drift
                    .examples
                    .iter()
                    .try_for_each(|it| writeln!(out, "  {}", it.replace(char::is_control, " ")))
            }
        }
    }

    fn write_answer(
        &self,
        out: &mut dyn Write,
        answer: &Answer,
        layers: Option<&Vec<String>>,
    ) -> io::Result<()> {
        let mut row = |name: &str, value: &str| writeln!(out, "  {name}\t{value}");
        let client = match answer.client {
            Client::Pod => "a pod",
            Client::Node => "the node",
            Client::Outside => "outside",
        };
        match self.question.from.and_then(|from| from.address(answer.planned.family())) {
            Some(ip) => row("client", &format!("{client} ({ip})"))?,
            None => row("client", client)?,
        }
        let verdict = json!(answer.verdict).as_str().unwrap_or_default().to_owned();
        row("verdict", &[verdict].iter().chain(&answer.reason).join(": "))?;
        if let Some(ranges) = &answer.allowed_sources {
            row("only from", &listed(ranges.iter(), ", "))?;
        }
        if !answer.backends.is_empty() {
            row("backends", &listed(answer.backends.iter().map(|it| answer.named(*it)), "\n\t"))?;
        }
        if let Some(scheduler) = answer.scheduler {
            row("scheduler", &scheduler.to_string())?;
        }
        if !answer.split.is_empty() {
            let shares = answer.split.iter().map(|it| match (it.share, it.backends) {
                (0, _) => format!("{}: 0%", it.service),
                (_, 0) => format!("{}: 0%, since it has no usable endpoint", it.service),
                (_, 1) => format!("{}: {}% to 1 backend", it.service, it.percent),
                (_, count) => format!("{}: {}% to {count} backends", it.service, it.percent),
            });
            row("split", &listed(shares, "\n\t"))?;
        }
        if !answer.excluded.is_empty() {
            let excluded = answer.excluded.iter().map(|it| {
                let named = it.endpoint.parse().map(|backend| answer.named(backend));
                format!("{}: {}", named.as_ref().unwrap_or(&it.endpoint), it.reason)
            });
            row("not chosen", &listed(excluded, "\n\t"))?;
        }
        if answer.verdict == Verdict::Forward {
            let masquerade = match (answer.masquerade, answer.hairpin) {
                (true, _) => "yes",
                (false, true) => "only when the client reaches itself",
                (false, false) => "no",
            };
            row("masquerade", masquerade)?;
            if answer.direct {
                row("forwarding", "direct")?;
            }
            if let Some(late) = self.not_ready_for_direct(answer).filter(|it| !it.is_empty()) {
                let why = |it| format!("{}: not ready for direct forwarding", answer.named(it));
                row("by NAT", &listed(late.iter().copied().map(why), "\n\t"))?;
            }
            row(
                "affinity",
                &answer.affinity_seconds.map_or("none".into(), |it| format!("ClientIP, {it} s")),
            )?;
            match layers {
                Some(layers) if layers.is_empty() => row("fast path", "no")?,
                Some(layers) => {
                    row("fast path", &format!("yes: {} layer", layers.join(" layer and ")))?
                }
                None => {}
            }
        }
        if !answer.also_claimed_by.is_empty() {
            row(
                "taken from",
                &format!("{}, being younger", listed(answer.also_claimed_by.iter(), ", ")),
            )?;
        }
        Ok(())
    }
}

/// `fd00::1:80` is an address, but may have been meant as `[fd00::1]:80`.
fn with_brackets(ip: IpAddr) -> Option<SocketAddr> {
    let text = ip.to_string();
    let (address, port) = text.rsplit_once(':')?;
    format!("[{address}]:{port}").parse().ok()
}

fn heading(answer: &Answer) -> String {
    let Answer { planned, kind, service, .. } = answer;
    if planned.is_node_port() {
        format!(
            "{}/{} is the {} {kind} of {service}",
            planned.port,
            planned.protocol,
            planned.family()
        )
    } else {
        format!("{planned} is the {kind} of {service}")
    }
}

fn listed(items: impl ExactSizeIterator<Item: ToString>, between: &str) -> String {
    let more = items.len().checked_sub(MAX_LISTED + 1).map(|more| format!("and {} more", more + 1));
    items.take(MAX_LISTED).map(|item| item.to_string()).chain(more).join(between)
}
