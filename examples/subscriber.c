/* Follows one station without losing a result, as docs/protocol.md describes.
 *
 *   sudo apt install libzmq3-dev libcjson-dev
 *   cc subscriber.c -o subscriber -lzmq -lcjson
 *   ./subscriber tcp://127.0.0.1:5555 tcp://127.0.0.1:5556 0
 *
 * The last argument is the last seq that you have. It exits 1 when the station times out.
 */
#include <cjson/cJSON.h>
#include <stdio.h>
#include <stdlib.h>
#include <zmq.h>

static const int TIMEOUT_MS = 5000;

static void exit_with_error(const char *message) {
    fprintf(stderr, "%s: do not pass any part\n", message);
    exit(1);
}

static cJSON *get_field(const cJSON *object, const char *name) {
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

static long long get_integer(const cJSON *item) {
    if (!cJSON_IsNumber(item)) exit_with_error("The station sent an error or an unknown message");
    return (long long)item->valuedouble;
}

/* Returns the JSON in a message's last frame. */
static cJSON *receive_json(void *socket) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    do {
        if (zmq_msg_recv(&frame, socket, 0) < 0) exit_with_error("The station timed out");
    } while (zmq_msg_more(&frame));
    cJSON *message = cJSON_ParseWithLength(zmq_msg_data(&frame), zmq_msg_size(&frame));
    zmq_msg_close(&frame);
    return message;
}

static void print_result(const char *origin, const cJSON *result) {
    long long seq = get_integer(get_field(result, "seq"));
    printf("%s %lld %s\n", origin, seq, cJSON_GetStringValue(get_field(result, "verdict")));
}

static void replay_results(void *control, long long after, long long through) {
    while (after < through) {
        char request[100];
        int length = snprintf(request, sizeof request,
                              "{\"request\":\"replay\",\"after\":%lld,\"through\":%lld}", after,
                              through);
        if (zmq_send(control, request, length, 0) < 0) exit_with_error("The request timed out");
        cJSON *page = receive_json(control), *item;
        long long reached = get_integer(get_field(page, "through"));
        if (reached <= after) exit_with_error("The control socket is another station's");
        cJSON_ArrayForEach(item, get_field(page, "missing")) {
            printf("missing %lld %lld\n", get_integer(cJSON_GetArrayItem(item, 0)),
                   get_integer(cJSON_GetArrayItem(item, 1)));
        }
        cJSON_ArrayForEach(item, get_field(page, "results")) print_result("replayed", item);
        cJSON_Delete(page);
        after = reached;
    }
}

static void *open_socket(void *context, int socket_type, const char *address) {
    void *socket = zmq_socket(context, socket_type);
    zmq_setsockopt(socket, ZMQ_RCVTIMEO, &TIMEOUT_MS, sizeof TIMEOUT_MS);
    zmq_setsockopt(socket, ZMQ_SNDTIMEO, &TIMEOUT_MS, sizeof TIMEOUT_MS);
    if (zmq_connect(socket, address) < 0) exit_with_error("An address is not like tcp://HOST:PORT");
    return socket;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "Usage: %s PUBLISH CONTROL AFTER\n", argv[0]);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    void *context = zmq_ctx_new();
    void *results = open_socket(context, ZMQ_SUB, argv[1]);
    void *control = open_socket(context, ZMQ_REQ, argv[2]);
    zmq_setsockopt(results, ZMQ_SUBSCRIBE, "result/", 7);
    zmq_setsockopt(results, ZMQ_SUBSCRIBE, "heartbeat/", 10);

    for (long long last = atoll(argv[3]);;) {
        cJSON *message = receive_json(results);
        long long seq = get_integer(get_field(message, "seq"));
        int is_result = get_field(message, "verdict") != NULL;
        replay_results(control, last, seq - is_result);
        if (is_result) print_result("live", message);
        last = seq;
        cJSON_Delete(message);
    }
}
