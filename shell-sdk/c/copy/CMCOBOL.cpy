      *> CPI-C for multitrans: the fields of its calls, and the names
      *> of their values. It reads in fixed and in free format.
      *> Numbers are COMP-5, since GnuCOBOL stores COMP-4 big-endian.
       01  CONVERSATION-ID                PIC X(8).
       01  SYM-DEST-NAME                  PIC X(8).
       01  LOG-DATA                       PIC X(512).
       01  LOG-DATA-LENGTH                PIC S9(9) COMP-5.
       01  MODE-NAME                      PIC X(8).
       01  MODE-NAME-LENGTH               PIC S9(9) COMP-5.
       01  PARTNER-LU-NAME                PIC X(17).
       01  PARTNER-LU-NAME-LENGTH         PIC S9(9) COMP-5.
       01  SECURITY-PASSWORD              PIC X(10).
       01  SECURITY-PASSWORD-LENGTH       PIC S9(9) COMP-5.
       01  SECURITY-USER-ID               PIC X(10).
       01  SECURITY-USER-ID-LENGTH        PIC S9(9) COMP-5.
       01  TP-NAME                        PIC X(64).
       01  TP-NAME-LENGTH                 PIC S9(9) COMP-5.
       01  MAXIMUM-BUFFER-SIZE            PIC S9(9) COMP-5.
       01  RECEIVED-LENGTH                PIC S9(9) COMP-5.
       01  REQUESTED-LENGTH               PIC S9(9) COMP-5.
       01  SEND-LENGTH                    PIC S9(9) COMP-5.
       01  CONVERSATION-SECURITY-TYPE     PIC S9(9) COMP-5.
           88  CM-SECURITY-NONE                 VALUE 0.
           88  CM-SECURITY-SAME                 VALUE 1.
           88  CM-SECURITY-PROGRAM              VALUE 2.
           88  CM-SECURITY-DISTRIBUTED          VALUE 3.
           88  CM-SECURITY-MUTUAL               VALUE 4.
           88  CM-SECURITY-PROGRAM-STRONG       VALUE 5.
       01  CONVERSATION-STATE             PIC S9(9) COMP-5.
           88  CM-RESET-STATE                   VALUE 1.
           88  CM-INITIALIZE-STATE              VALUE 2.
           88  CM-SEND-STATE                    VALUE 3.
           88  CM-RECEIVE-STATE                 VALUE 4.
           88  CM-SEND-PENDING-STATE            VALUE 5.
           88  CM-CONFIRM-STATE                 VALUE 6.
           88  CM-CONFIRM-SEND-STATE            VALUE 7.
           88  CM-CONFIRM-DEALLOCATE-STATE      VALUE 8.
           88  CM-DEFER-RECEIVE-STATE           VALUE 9.
           88  CM-DEFER-DEALLOCATE-STATE        VALUE 10.
           88  CM-SYNC-POINT-STATE              VALUE 11.
           88  CM-SYNC-POINT-SEND-STATE         VALUE 12.
           88  CM-SYNC-POINT-DEALLOCATE-STATE   VALUE 13.
       01  CONVERSATION-TYPE              PIC S9(9) COMP-5.
           88  CM-BASIC-CONVERSATION            VALUE 0.
           88  CM-MAPPED-CONVERSATION           VALUE 1.
       01  DATA-RECEIVED                  PIC S9(9) COMP-5.
           88  CM-NO-DATA-RECEIVED              VALUE 0.
           88  CM-DATA-RECEIVED                 VALUE 1.
           88  CM-COMPLETE-DATA-RECEIVED        VALUE 2.
           88  CM-INCOMPLETE-DATA-RECEIVED      VALUE 3.
       01  DEALLOCATE-TYPE                PIC S9(9) COMP-5.
           88  CM-DEALLOCATE-SYNC-LEVEL         VALUE 0.
           88  CM-DEALLOCATE-FLUSH              VALUE 1.
           88  CM-DEALLOCATE-CONFIRM            VALUE 2.
           88  CM-DEALLOCATE-ABEND              VALUE 3.
       01  ERROR-DIRECTION                PIC S9(9) COMP-5.
           88  CM-RECEIVE-ERROR                 VALUE 0.
           88  CM-SEND-ERROR                    VALUE 1.
       01  FILL                           PIC S9(9) COMP-5.
           88  CM-FILL-LL                       VALUE 0.
           88  CM-FILL-BUFFER                   VALUE 1.
       01  PREPARE-TO-RECEIVE-TYPE        PIC S9(9) COMP-5.
           88  CM-PREP-TO-RECEIVE-SYNC-LEVEL    VALUE 0.
           88  CM-PREP-TO-RECEIVE-FLUSH         VALUE 1.
           88  CM-PREP-TO-RECEIVE-CONFIRM       VALUE 2.
       01  RECEIVE-TYPE                   PIC S9(9) COMP-5.
           88  CM-RECEIVE-AND-WAIT              VALUE 0.
           88  CM-RECEIVE-IMMEDIATE             VALUE 1.
       01  REQUEST-TO-SEND-RECEIVED       PIC S9(9) COMP-5.
           88  CM-REQ-TO-SEND-NOT-RECEIVED      VALUE 0.
           88  CM-REQ-TO-SEND-RECEIVED          VALUE 1.
       01  RETURN-CONTROL                 PIC S9(9) COMP-5.
           88  CM-WHEN-SESSION-ALLOCATED        VALUE 0.
           88  CM-IMMEDIATE                     VALUE 1.
       01  SEND-TYPE                      PIC S9(9) COMP-5.
           88  CM-BUFFER-DATA                   VALUE 0.
           88  CM-SEND-AND-FLUSH                VALUE 1.
           88  CM-SEND-AND-CONFIRM              VALUE 2.
           88  CM-SEND-AND-PREP-TO-RECEIVE      VALUE 3.
           88  CM-SEND-AND-DEALLOCATE           VALUE 4.
       01  STATUS-RECEIVED                PIC S9(9) COMP-5.
           88  CM-NO-STATUS-RECEIVED            VALUE 0.
           88  CM-SEND-RECEIVED                 VALUE 1.
           88  CM-CONFIRM-RECEIVED              VALUE 2.
           88  CM-CONFIRM-SEND-RECEIVED         VALUE 3.
           88  CM-CONFIRM-DEALLOC-RECEIVED      VALUE 4.
           88  CM-TAKE-COMMIT                   VALUE 5.
           88  CM-TAKE-COMMIT-SEND              VALUE 6.
           88  CM-TAKE-COMMIT-DEALLOCATE        VALUE 7.
       01  SYNC-LEVEL                     PIC S9(9) COMP-5.
           88  CM-NONE                          VALUE 0.
           88  CM-CONFIRM                       VALUE 1.
           88  CM-SYNC-POINT                    VALUE 2.
           88  CM-SYNC-POINT-NO-CONFIRM         VALUE 3.
       01  CM-RETCODE                     PIC S9(9) COMP-5.
           88  CM-OK                            VALUE 0.
           88  CM-ALLOCATE-FAILURE-NO-RETRY     VALUE 1.
           88  CM-ALLOCATE-FAILURE-RETRY        VALUE 2.
           88  CM-CONVERSATION-TYPE-MISMATCH    VALUE 3.
           88  CM-PIP-NOT-SPECIFIED-CORRECTLY   VALUE 5.
           88  CM-SECURITY-NOT-VALID            VALUE 6.
           88  CM-SYNC-LVL-NOT-SUPPORTED-LU     VALUE 7.
           88  CM-SYNC-LVL-NOT-SUPPORTED-SYS    VALUE 7.
           88  CM-SYNC-LVL-NOT-SUPPORTED-PGM    VALUE 8.
           88  CM-TPN-NOT-RECOGNIZED            VALUE 9.
           88  CM-TP-NOT-AVAILABLE-NO-RETRY     VALUE 10.
           88  CM-TP-NOT-AVAILABLE-RETRY        VALUE 11.
           88  CM-DEALLOCATED-ABEND             VALUE 17.
           88  CM-DEALLOCATED-NORMAL            VALUE 18.
           88  CM-PARAMETER-ERROR               VALUE 19.
           88  CM-PRODUCT-SPECIFIC-ERROR        VALUE 20.
           88  CM-PROGRAM-ERROR-NO-TRUNC        VALUE 21.
           88  CM-PROGRAM-ERROR-PURGING         VALUE 22.
           88  CM-PROGRAM-ERROR-TRUNC           VALUE 23.
           88  CM-PROGRAM-PARAMETER-CHECK       VALUE 24.
           88  CM-PROGRAM-STATE-CHECK           VALUE 25.
           88  CM-RESOURCE-FAILURE-NO-RETRY     VALUE 26.
           88  CM-RESOURCE-FAILURE-RETRY        VALUE 27.
           88  CM-UNSUCCESSFUL                  VALUE 28.
           88  CM-DEALLOCATED-ABEND-SVC         VALUE 30.
           88  CM-DEALLOCATED-ABEND-TIMER       VALUE 31.
           88  CM-SVC-ERROR-NO-TRUNC            VALUE 32.
           88  CM-SVC-ERROR-PURGING             VALUE 33.
           88  CM-SVC-ERROR-TRUNC               VALUE 34.
           88  CM-OPERATION-INCOMPLETE          VALUE 35.
           88  CM-SYSTEM-EVENT                  VALUE 36.
           88  CM-OPERATION-NOT-ACCEPTED        VALUE 37.
           88  CM-CALL-NOT-SUPPORTED            VALUE 48.
           88  CM-PARM-VALUE-NOT-SUPPORTED      VALUE 49.
           88  CM-TAKE-BACKOUT                  VALUE 100.
           88  CM-DEALLOCATED-ABEND-BO          VALUE 130.
           88  CM-DEALLOCATED-ABEND-SVC-BO      VALUE 131.
           88  CM-DEALLOCATED-ABEND-TIMER-BO    VALUE 132.
           88  CM-RESOURCE-FAIL-NO-RETRY-BO     VALUE 133.
           88  CM-RESOURCE-FAILURE-RETRY-BO     VALUE 134.
           88  CM-DEALLOCATED-NORMAL-BO         VALUE 135.
      *> The codes that only multitrans's own calls return.
           88  MT-NOT-FOUND                     VALUE 1001.
           88  MT-HELD                          VALUE 1002.
           88  MT-LIMIT                         VALUE 1003.
           88  MT-OUTCOME-UNKNOWN               VALUE 1004.
           88  MT-FAILED                        VALUE 1005.
           88  MT-REPLY-LOST                    VALUE 1006.
           88  MT-ROLLED-BACK                   VALUE 1007.
       01  MT-REQUEST-ID                  PIC 9(18) COMP-5.
      *> For ATBGTRN and ATBRTRN.
       01  MT-ATB-RETCODE                 PIC S9(9) COMP-5.
           88  MT-ATB-OK                        VALUE 0.
           88  MT-ATB-NOT-RESTORED              VALUE 4.
           88  MT-ATB-NO-WORK                   VALUE 8.
           88  MT-ATB-NOT-SCHEDULED             VALUE 16.
           88  MT-ATB-SYSTEM-ERROR              VALUE 20.
           88  MT-ATB-IN-PROGRESS               VALUE 24.
           88  MT-ATB-MUST-END                  VALUE 28.
      *> For ATBTER1, ATBTEA1 and ATBTEU1.
       01  MT-TEST-RETCODE                PIC S9(9) COMP-5.
           88  MT-TEST-OK                       VALUE 0.
           88  MT-TEST-WRONG-STATE              VALUE 4.
           88  MT-TEST-NO-SCHEDULER             VALUE 8.
           88  MT-TEST-FAILURE                  VALUE 16.
           88  MT-TEST-NOT-ALLOWED              VALUE 20.
           88  MT-TEST-CANCELLED                VALUE 24.
           88  MT-TEST-IN-CONVERSATION          VALUE 28.
