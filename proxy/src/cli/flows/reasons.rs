//! What each reason to stay off the fast path means. `docs/fast-path.md` has the same names.

pub(super) const NO_FAST_PATH: &str = "no_fast_path";
pub(super) const NOT_FORWARDED: &str = "not_forwarded";
pub(super) const NOT_RUNNING: &str = "not_running";

const MEANINGS: [(&str, &str); 25] = [
    (NO_FAST_PATH, "only ebpf mode has a fast path"),
    (NOT_FORWARDED, "the client is the node itself, and the shortcut carries only forwarded flows"),
    (NOT_RUNNING, "the fast path is off, and shunt's log says why"),
    ("not_tracked", "conntrack no longer has it"),
    ("not_a_service", "shunt did not translate it; an earlier proxy may have"),
    ("not_established", "it is opening or half closed"),
    ("unanswered", "it has had no reply"),
    ("conntrack_helper", "a conntrack helper must read its packets"),
    ("no_timeout_policy", "it is older than ebpf mode here, or shunt cannot set a timeout policy"),
    ("short_timeout", "its entry in conntrack could expire during a lease"),
    ("map_full", "the flow map has reached its limit"),
    ("never_left", "it is dropped, queued or for the node itself, or leaves by IPIP or WireGuard"),
    ("left_twice", "a rule or a tc filter mirrors it"),
    ("altered", "something on the node changes more than its addresses, ports and one hop"),
    ("tunnel_or_ipsec", "IPsec state or a tunnel key travels with it"),
    ("zero_window", "the receiver's window is closed"),
    ("link_excluded", "the shortcut would skip another owner's program or queue on its link"),
    ("flooded", "a bridge has not learned where to send it"),
    ("one_direction", "TCP takes the shortcut both ways or not at all, and one has not earned it"),
    ("no_heartbeat", "shunt was not running when it last sent"),
    ("other_protocol", "it is not TCP or UDP"),
    ("not_admitted", "too few packets lately, or they are not plain TCP or UDP over Ethernet"),
    ("ttl_expiring", "its packets arrive with a TTL of 1"),
    ("no_lease", "it has just been admitted, and its next packet is a witness"),
    ("lease_expired", "it is idle, and its next packet is a witness"),
];

pub(super) fn meaning(reason: &str) -> Option<&'static str> {
    MEANINGS.iter().find(|(name, _)| *name == reason).map(|(_, meaning)| *meaning)
}

#[cfg(test)]
mod tests {
    use shunt_maps::Decline;

    use super::*;

    #[test]
    fn every_reason_of_a_whole_flow_has_a_meaning_and_is_in_the_manual() {
        for (stage, reason) in Decline::ALL.iter().map(|it| it.labels()) {
            let is_of_a_flow = matches!(stage, "admission" | "witness") && reason != "queue_full";
            assert!(!is_of_a_flow || meaning(reason).is_some(), "{reason}");
        }
        let manual = include_str!("../../../../docs/fast-path.md");
        for (reason, _) in MEANINGS {
            assert!(manual.contains(&format!("`{reason}`")), "{reason}");
        }
    }
}
