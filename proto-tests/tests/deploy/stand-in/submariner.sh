#!/bin/sh
# Does to its IKE daemon what Submariner's gateway does. It leads once /etc/ipsec.d/lead exists,
# and then makes the calls in $WHACK_CALLS, one a line.
set -eu
trap 'exit 0' TERM
echo "%any %any : PSK \"$CE_IPSEC_PSK\"" >/etc/ipsec.d/submariner.secrets
until [ -e /etc/ipsec.d/lead ]; do sleep 0.5; done
rm /etc/ipsec.d/lead

/usr/local/bin/pluto &
pluto=$!
until [ -e /run/pluto/pluto.ctl ]; do sleep 0.2; done
/usr/libexec/ipsec/whack --trafficstatus
echo "$WHACK_CALLS" | while read -r call; do
  # shellcheck disable=SC2086
  /usr/sbin/ipsec whack $call
done
echo "the gateway has made its calls"
wait "$pluto"
