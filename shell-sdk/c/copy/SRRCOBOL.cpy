      *> The return code of SRRCMIT and SRRBACK.
       01  RR-RETCODE                     PIC S9(9) COMP-5.
           88  RR-OK                            VALUE 0.
           88  RR-COMMITTED-OUTCOME-PENDING     VALUE 101.
           88  RR-COMMITTED-OUTCOME-MIXED       VALUE 102.
           88  MT-RR-OUTCOME-UNKNOWN            VALUE 103.
           88  RR-PROGRAM-STATE-CHECK           VALUE 200.
           88  RR-BACKED-OUT                    VALUE 300.
           88  RR-BACKED-OUT-OUTCOME-PENDING    VALUE 301.
           88  RR-BACKED-OUT-OUTCOME-MIXED      VALUE 302.
